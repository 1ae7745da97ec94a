"""Writes that a kill cannot leave half done, and that keep users' text as text."""

import csv
import io
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from nnunet_gmln.errors import InputError, is_lack_of_space

STAGING_PREFIX = ".partial-"

_PROBE_BYTES = 2**20


@contextmanager
def atomic(destination: Path) -> Iterator[Path]:
    """Yields a path of the same name to write a file or folder to; it becomes `destination` on success.

    The path lies in a hidden folder beside the destination, where searches by file ending pass it over.
    A full disk raises an OSError that names the destination, whatever the writer made of it.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(mkdtemp(prefix=STAGING_PREFIX, dir=destination.parent))
    draft = staging / destination.name
    try:
        yield draft
        if draft.is_file():
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(destination)
    except (OSError, RuntimeError) as error:
        if (cause := _lack_of_space(error, draft)) is None:
            raise
        raise OSError(cause.errno, cause.strerror, str(destination)) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _lack_of_space(error: Exception, draft: Path) -> OSError | None:
    """PyTorch and SimpleITK do not say why a write failed, so this writes some more to find out."""
    if not is_lack_of_space(error):
        try:
            with (draft if draft.is_file() else draft.with_name(STAGING_PREFIX)).open("ab") as file:
                file.write(bytes(_PROBE_BYTES))
        except OSError as cause:
            error = cause
    return error if isinstance(error, OSError) and is_lack_of_space(error) else None


def write_text(destination: Path, text: str) -> None:
    with atomic(destination) as draft:
        draft.write_text(text, encoding="utf-8")


def read_json(path: Path, kind: type = object) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, kind):
        raise InputError(f"{path} holds a {type(content).__name__} where a {kind.__name__} belongs.")
    return content


def write_json(destination: Path, content: Any) -> None:
    write_text(destination, json.dumps(content, indent=2) + "\n")


def csv_text(rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()) -> str:
    """By default, the columns are all keys in the order of their first use."""
    rows, text = list(rows), io.StringIO()
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *(map(row.get, columns) for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, line) for line in lines)
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    """Leaves NaN empty, and keeps spreadsheets from running a name as a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return None if isinstance(value, float) and math.isnan(value) else value
