"""Remembers what was worked out from files that have not changed since."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import write_text

_FORMAT = 2


class Cache:
    """Saved also when the work is interrupted. Threads may share it."""

    def __init__(self, output: Path) -> None:
        self._path, self._version = output / ".cache.json", [_FORMAT, version("nnunet-gmln")]
        self._entries: dict[str, Any] = {}
        self._has_changed = False
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            stored = json.loads(self._path.read_bytes())
            self._entries = stored["entries"] if stored["version"] == self._version else {}

    def get(self, key: str, files: Iterable[Path], compute: Callable[[], Any]) -> Any:
        """`compute` returns what JSON can hold."""
        stamp = [_stamp(path) for path in files]
        if self._entries.get(key, [None])[0] != stamp:
            self._entries[key] = [stamp, compute()]
            self._has_changed = True
        return self._entries[key][1]

    def forget(self, key: str) -> None:
        self._entries.pop(key, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_changed:
            write_text(self._path, json.dumps({"version": self._version, "entries": self._entries}))


def _stamp(path: Path) -> list[int]:
    try:
        status = path.stat()
    except FileNotFoundError:
        raise InputError(f"{path} is missing.") from None
    # A copy can keep the size and the modification time, but not the change time.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
