"""The error that users are meant to read."""

import errno
import sys
from types import TracebackType


class InputError(ValueError):
    """A file, setting or argument is unusable. The message names the cause and, if there is one, the fix."""


def is_lack_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def report_input_errors_plainly() -> None:
    """nnU-Net's commands catch nothing, and neither a refusal nor a full disk is a crash."""
    previous = sys.excepthook
    if getattr(previous, "__module__", None) == __name__:
        return

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, InputError) or is_lack_of_space(error):
            print(f"Error: {error}", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = report
