"""The error that users are meant to read."""

import sys
from types import TracebackType


class InputError(ValueError):
    """A file, setting or argument is unusable. The message names the cause and, if there is one, the fix."""


def report_input_errors_plainly() -> None:
    """nnU-Net's commands catch nothing, and a refusal is not a crash."""
    previous = sys.excepthook
    if getattr(previous, "__module__", None) == __name__:
        return

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, InputError):
            print(f"Error: {error}", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = report
