"""Sorts DICOM files into series, from their headers. What a series prints identifies no person."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_SERIES_UID = re.compile(rb"\x20\0\x0e\0....([\d.]+)", re.DOTALL)  # its tag, type and length, and itself
_HEADER_BYTES = 2**18
_TAGS = {
    "series": "0020|000e",
    "study": "0020|000d",
    "date": "0008|0020",
    "number": "0020|0011",
    "description": "0008|103e",
    "protocol": "0018|1030",
    "agent": "0018|0010",
    "id": "0010|0020",
    "name": "0010|0010",
    "birth": "0010|0030",
}


@dataclass(frozen=True)
class Series:
    files: tuple[Path, ...] = field(repr=False)  # sorted by name, not by position
    number: str
    description: str
    has_contrast_agent: bool
    # Only to compare series by: two digests, and the study's date.
    person: str = field(repr=False)
    study: str = field(repr=False)
    day: str = field(repr=False)

    def __str__(self) -> str:
        title = " ".join(
            filter(None, ("DICOM series", self.number, self.description and f'"{self.description}"'))
        )
        return f"{title} of {len(self.files)} files"


def is_dicom(path: Path) -> bool:
    """By its content, as scanners write any name. Files with another type's ending are not opened."""
    if path.name.upper() == "DICOMDIR" or re.fullmatch(
        r"\.(?!dcm|ima|img|mr)[a-z]{2,4}", path.suffix, re.IGNORECASE
    ):
        return False
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM" or path.suffix.lower() == ".dcm"
    except OSError:
        return path.suffix.lower() == ".dcm"


def find_series(files: Iterable[Path]) -> list[Series]:
    """The series in the DICOM files of one folder. A damaged file stays with its series, which then fails."""
    members, headers, unreadable = defaultdict(list), {}, []
    for path in files:
        if tags := _read_tags(path):
            key = tags["series"], tags["number"], tags["id"], tags["name"]
            members[key].append(path)
            headers[key] = tags
        else:
            unreadable.append(path)
    by_uid = {key[0].encode(errors="replace"): paths for key, paths in members.items()}
    for path in unreadable:
        with suppress(OSError), path.open("rb") as file:
            # Reports and annotations, which hold no image either, name their own series too.
            uids = _SERIES_UID.findall(file.read(_HEADER_BYTES))
            if len(uids) == 1 and uids[0] in by_uid:
                by_uid[uids[0]].append(path)
    found = (_series(tuple(sorted(paths)), headers[key]) for key, paths in members.items())
    return sorted(found, key=lambda series: series.files[0])


def _read_tags(path: Path) -> dict[str, str] | None:
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetImageIO("GDCMImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        return None
    return {
        name: reader.GetMetaData(tag).strip(" \0") if reader.HasMetaDataKey(tag) else ""
        for name, tag in _TAGS.items()
    }


def _series(files: tuple[Path, ...], tags: dict[str, str]) -> Series:
    description = re.sub(r"[^ -~]", "?", tags["description"] or tags["protocol"])
    personal = " ".join(tags[name] for name in ("id", "name", "birth", "date"))
    for word in re.findall(r"[A-Za-z\d]{3,}", personal):  # Descriptions are typed by hand.
        description = re.sub(rf"(?<![a-z\d]){word}(?![a-z\d])", "?", description, flags=re.IGNORECASE)
    person, study = (
        hashlib.sha256(text.encode(errors="replace")).hexdigest()
        for text in (f"{tags['id']} {tags['name']}", tags["study"] or str(files[0]))
    )
    agent = tags["agent"].lower() not in ("", "no", "none")
    return Series(files, re.sub(r"\D", "", tags["number"]), description, agent, person, study, tags["date"])
