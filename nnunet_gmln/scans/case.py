"""One case: which file is which channel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_gmln.scans import names
from nnunet_gmln.scans.dicom import Series
from nnunet_gmln.scans.patients import patient_name

TABLE_HINT = (
    "`nnunet-gmln cases FOLDER --output cases.csv` writes which file was taken for what. "
    "Correct that table, and give it in place of the folder."
)


@dataclass(frozen=True)
class Source:
    """A file, one volume of a 4-D file, or a DICOM series, whose `path` is its first file."""

    path: Path
    volume: int | None = None
    series: Series | None = None

    @property
    def files(self) -> Sequence[Path]:
        return self.series.files if self.series else (self.path,)


@dataclass(frozen=True)
class Case:
    """The candidates for each channel and for the label. No voxel has been read or checked yet."""

    name: str
    folder: Path
    channels: Mapping[str, Sequence[Source]]  # by `names.standard_name`
    labels: Sequence[Path] = ()
    problems: Sequence[str] = ()
    stated_patient: str | None = None  # by a table or by the folders
    brain_mask: Path | None = None  # the user's own, for scans that still have their skull

    @property
    def patient(self) -> str:
        """A name shared by all cases of one person, up to `names.case_key`."""
        return self.stated_patient or patient_name(self.name)

    @property
    def files(self) -> set[Path]:
        scans = {path for sources in self.channels.values() for source in sources for path in source.files}
        return scans.union(self.labels, [self.brain_mask] if self.brain_mask else [])


def channel_names(dataset_json: Mapping) -> tuple[str, ...]:
    declared = dataset_json.get("channel_names") or dataset_json.get("modality") or {}
    return tuple(declared[index] for index in sorted(declared, key=int))


def channel_keys(channels: Sequence[str]) -> list[str]:
    """The keys of `Case.channels`. nnU-Net allows a name twice; such channels can only be numbered."""
    keys = [names.standard_name(channel) for channel in channels]
    return [key if keys.count(key) == 1 else f"{key} {index}" for index, key in enumerate(keys)]
