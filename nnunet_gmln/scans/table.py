"""The table of cases: a CSV file with a row for each case and a column for each channel."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import csv_text
from nnunet_gmln.scans import names
from nnunet_gmln.scans.case import Case, Source, channel_keys
from nnunet_gmln.scans.dicom import Series, find_series, is_dicom

BRAIN_MASK = "<brain mask>"
_CASE, _PATIENT = "<case>", "<patient>"
_HEADINGS = {
    _CASE: r"case(id|name)?",
    _PATIENT: r"(patient|subject)(id)?",
    BRAIN_MASK: r"brainmask",
    names.LABEL: r"labels?|seg(mentation)?",
}
_OR = " | "  # between the candidates in one cell
_MAX_BYTES = 2**26

_Row = tuple[int, list[str]]  # a line's number and its cells
_SeriesIn = Callable[[Path], list[Series]]  # cached, as many series may share a folder


def is_table(path: Path) -> bool:
    return (
        Path(path).suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")
        and Path(path).is_file()
    )


def table_text(cases: Sequence[Case], channels: Sequence[str]) -> str:
    """Paths are absolute, so that the table can be kept anywhere."""
    keys = channel_keys(channels)
    rows = [
        {
            "case": case.name,
            "patient": case.patient,
            **{key: _OR.join(map(_cell, case.channels.get(key, ()))) for key in keys},
            "label": _OR.join(map(str, case.labels)),
            "brain_mask": case.brain_mask,
        }
        for case in cases
    ]
    optional = ["brain_mask"] * any(case.brain_mask for case in cases)
    return csv_text(rows, ["case", "patient", *keys, "label", *optional])


def read_table(path: Path, channels: Sequence[str]) -> list[Case]:
    """Relative paths start at the table's folder. Columns with other headings are passed over."""
    path = Path(os.path.abspath(path))
    columns, rows = _read_rows(path, channels)
    lines: dict[str, int] = {}
    cases, series_in = [], cache(_series_in)
    for line, cells in rows:
        try:
            case = _read_case(columns, cells, path.parent, series_in)
            if (first := lines.setdefault(names.case_key(case.name), line)) != line:
                raise InputError(f"the case {case.name!r} is also in line {first}")
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}.") from None
        cases.append(case)
    if not cases:
        raise InputError(f"{path} lists no case. Add a row for each.")
    return _with_shared_files_noted(_with_one_spelling_a_patient(cases))


def column_of(heading: str, channels: Sequence[str] = ()) -> str | None:
    compact = re.sub(r"[\W_]+", "", heading.casefold())
    own = {re.sub(r"[\W_]+", "", key.casefold()): key for key in channel_keys(channels)}
    special = (column for column, form in _HEADINGS.items() if re.fullmatch(form, compact))
    return own.get(compact) or names.modality_of(compact) or next(special, None)


def given_case(
    name: str,
    cells: Iterable[tuple[str, Path]],
    patient: str | None = None,
    series_in: _SeriesIn | None = None,
) -> Case:
    """A case from paths that the user chose, each with its column."""
    series_in = series_in or cache(_series_in)
    channels, labels, masks, problems = defaultdict(list), [], [], []
    for column, path in cells:
        try:
            if column == names.LABEL:
                labels.append(path)
            elif column == BRAIN_MASK:
                masks.append(path)
            else:
                source = _source(path, series_in)
                channels[column].append(source)
        except InputError as error:
            problems.append(f"{path}: {error}")
    sources = [source for candidates in channels.values() for source in candidates]
    if len({source.series.person for source in sources if source.series}) > 1:
        problems.append("its DICOM series are of different patients, according to their headers")
    if len(masks) > 1:
        problems.append(f"{' and '.join(map(str, masks))}: {len(masks)} candidates for the brain mask")
    folder = Path(os.path.abspath(sources[0].path)).parent if sources else Path(name)
    return Case(name, folder, dict(channels), labels, problems, patient, next(iter(masks), None))


def _cell(source: Source) -> str:
    return str(source.path) if source.volume is None else f"{source.path}#{source.volume}"


def _source(path: Path, series_in: _SeriesIn) -> Source:
    if (match := re.fullmatch(r"(.+)#(\d{1,4})", path.name)) and names.is_volume(match[1]):
        return Source(path.with_name(match[1]), int(match[2]))
    is_folder = os.path.isdir(path)
    if not is_folder and not is_dicom(path):
        return Source(path)
    folder = path if is_folder else path.parent
    found = [series for series in series_in(folder) if is_folder or path in series.files]
    if len(found) != 1:
        fix = "; name any one file of the series instead" if found else ""
        raise InputError(f"holds {len(found)} readable DICOM series{fix}")
    return Source(found[0].files[0], series=found[0])


def _series_in(folder: Path) -> list[Series]:
    return find_series(path for path in folder.iterdir() if not path.name.startswith(".") and is_dicom(path))


def _read_rows(path: Path, channels: Sequence[str]) -> tuple[list[str | None], list[_Row]]:
    """The columns, and the rows below the headings. The separator is the one that gives such headings."""
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is past the limit of {_MAX_BYTES >> 20} MB for a table.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save the table as "CSV UTF-8".') from None
    for separator in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error:
            continue
        for index, (_, headings) in enumerate(rows):
            columns = [column_of(heading, channels) for heading in headings]
            if _CASE in columns and set(columns) - {_CASE, _PATIENT, None}:
                if twice := [
                    h for h, each in zip(headings, columns, strict=True) if each and columns.count(each) > 1
                ]:
                    raise InputError(f"{path}: the columns {' and '.join(twice)} mean the same. Keep one.")
                return columns, [row for row in rows[index + 1 :] if any(row[1]) and row[1] != headings]
    raise InputError(
        f"{path} is not a table of cases. It needs a row of headings, such as "
        f"case,patient,{','.join(channels)},label, which `nnunet-gmln cases FOLDER` prints."
    )


def _read_case(
    columns: Sequence[str | None], cells: Sequence[str], folder: Path, series_in: _SeriesIn
) -> Case:
    if any(cells[len(columns) :]):
        raise InputError("it has more cells than there are headings; put a path with a comma in quotes")
    row = {column: cell for column, cell in zip(columns, cells, strict=False) if column and cell}
    name, patient = (row.pop(column, "").removeprefix("'") for column in (_CASE, _PATIENT))
    if not name or name != names.safe_name(name):
        raise InputError(f"the case needs a name that can be a file's, unlike {name!r}")
    if rounded := [text for text in (name, patient) if re.fullmatch(r"\d[.,]\d+E\+\d+", text)]:
        raise InputError(f"a spreadsheet has rounded a name to {rounded[0]}; format the column as text")
    paths = [
        (column, _locate(folder, part.strip()))
        for column, cell in row.items()
        for part in cell.split(_OR.strip())
        if part.strip()
    ]
    name, patient = (_with_leading_zeros(text, [path for _, path in paths]) for text in (name, patient))
    return given_case(name, paths, patient or None, series_in)


def _with_leading_zeros(name: str, paths: Sequence[Path]) -> str:
    """Spreadsheets turn 007 into 7, but not within a path."""
    if not (name.isdigit() and paths):
        return name
    match = re.search(rf"/(0+{name})[-_ ./]", paths[0].as_posix())
    return match[1] if match else name


def _locate(folder: Path, text: str) -> Path:
    """Also as Windows would find it: with backslashes, and in any letter case."""
    if "\0" in text:
        raise InputError("a path holds a NUL character")
    if os.path.lexists(path := os.path.abspath(folder / os.path.expanduser(text))):
        return Path(path)
    found = Path()
    for part in Path(os.path.abspath(folder / os.path.expanduser(text.replace("\\", "/")))).parts:
        if not os.path.lexists(found / part) and os.path.isdir(found) and os.access(found, os.R_OK):
            name, mark, volume = part.partition("#")
            alike = [other for other in os.listdir(found) if other.casefold() == name.casefold()]
            part = alike[0] + mark + volume if len(alike) == 1 else part
        found /= part
    return found


def _with_one_spelling_a_patient(cases: Sequence[Case]) -> list[Case]:
    keys = [names.case_key(case.patient).lstrip("0") for case in cases]
    spellings = {key: case.patient for key, case in reversed(list(zip(keys, cases, strict=True)))}
    return [
        replace(case, stated_patient=spellings[key]) if case.stated_patient else case
        for key, case in zip(keys, cases, strict=True)
    ]


def _with_shared_files_noted(cases: Sequence[Case]) -> list[Case]:
    """A cell that was copied down by mistake would mix two people."""
    owners = defaultdict(list)
    for case in cases:
        for path in case.files:
            owners[path].append(case.name)
    noted = []
    for case in cases:
        shared = sorted(path for path in case.files if len(owners[path]) > 1)[:1]
        problems = [f"{path}: the table gives it to {names.listed(owners[path], 5)}" for path in shared]
        noted.append(replace(case, problems=[*case.problems, *problems]))
    return noted
