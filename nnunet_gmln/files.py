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

from nnunet_gmln.errors import InputError

STAGING_PREFIX = ".partial-"


@contextmanager
def atomic(destination: Path) -> Iterator[Path]:
    """Yields a path of the same name to write a file or folder to; it becomes `destination` on success.

    The path lies in a hidden folder beside the destination, where searches by file ending pass it over.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(mkdtemp(prefix=STAGING_PREFIX, dir=destination.parent))
    try:
        draft = staging / destination.name
        yield draft
        if draft.is_file():
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(destination)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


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
