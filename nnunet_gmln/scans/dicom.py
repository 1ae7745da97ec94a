"""Sorts DICOM files into series, from their headers. Nothing that identifies a person leaves this module."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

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
    # Digests, which only tell whether two series share the person, the day and the study.
    person: str = field(repr=False)
    day: str = field(repr=False)
    study: str = field(repr=False)

    def __str__(self) -> str:
        title = " ".join(
            filter(None, ("DICOM series", self.number, self.description and f'"{self.description}"'))
        )
        return f"{title} of {len(self.files)} files"


def is_dicom(path: Path) -> bool:
    """By its content, as scanners write any name. Files with another type's ending are not opened."""
    if path.name.upper() == "DICOMDIR" or re.fullmatch(
        r"\.(?!dcm|ima)[a-z]{2,4}", path.suffix, re.IGNORECASE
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
    """The series in the DICOM files of one folder. Files without a readable image belong to none."""
    found = defaultdict(list)
    for path in sorted(files):
        if tags := _read_tags(path):
            found[tags["series"], tags["number"], tags["id"], tags["name"]].append((path, tags))
    return [_series(tuple(path for path, _ in members), members[0][1]) for members in found.values()]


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
    person, day, study = (
        hashlib.sha256(text.encode(errors="replace")).hexdigest()
        for text in (f"{tags['id']} {tags['name']}", tags["date"], tags["study"] or str(files[0]))
    )
    agent = tags["agent"].lower() not in ("", "no", "none")
    return Series(files, re.sub(r"\D", "", tags["number"]), description, agent, person, day, study)
