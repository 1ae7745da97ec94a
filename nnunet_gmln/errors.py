"""The error that users are meant to read."""


class InputError(ValueError):
    """A file, setting or argument is unusable. The message names the cause and, if there is one, the fix."""
