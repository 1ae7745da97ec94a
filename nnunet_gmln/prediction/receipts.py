"""What a mask in an output folder was made from, and whether it is still the mask that was written."""

import hashlib
from enum import Enum, auto
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from nnunet_gmln.brats.labels import read_labels
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json, write_json
from nnunet_gmln.prediction.label_scheme import Regions, volumes_ml
from nnunet_gmln.scans.cases import Case
from nnunet_gmln.scans.volumes import CutShort


class MaskState(Enum):
    AS_WRITTEN = auto()
    EDITED = auto()
    UNUSABLE = auto()  # missing, cut short, or left over from before an interrupted replacement


class Receipt(BaseModel):
    format: Literal[1, 2] = 2
    settings: dict[str, Any]
    inputs: dict[str, list[int]]  # the size and the time of change of each file
    roles: dict[str, list[str]] | None  # the files of each channel; format 1 does not know them
    files: list[str]  # written beside the mask, relative to the output folder
    mask_sha256: str | None  # None in format 1
    replaced_sha256: str | None = None  # Set while the case's files are being put in place.
    regions: Regions
    volumes_ml: dict[str, float]
    patient: str = ""
    flags: list[str] = []

    @classmethod
    def read(cls, path: Path, regions: Regions) -> Self | None:
        """None if there is none that can be read. `regions` stand in for those that format 1 lacks."""
        try:
            content = read_json(path, dict)
            if "format" not in content:
                settings = {key: value for key, value in content["settings"].items() if key != "format"}
                files = [f"{path.stem}{ending}" for ending in content["endings"] if ending != ".nii.gz"]
                content |= {"format": 1, "settings": settings, "files": files, "regions": regions}
                content |= {"roles": None, "mask_sha256": None}
            return cls.model_validate(content)
        except (OSError, InputError, ValidationError, KeyError, TypeError, AttributeError):
            return None

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump())

    def state_of(self, mask: Path) -> MaskState:
        if not mask.is_file():
            return MaskState.UNUSABLE
        digest = sha256_of(mask)
        if digest in (self.mask_sha256, self.replaced_sha256):
            return MaskState.AS_WRITTEN if self.replaced_sha256 is None else MaskState.UNUSABLE
        try:
            volumes = self.measure(mask)
        except CutShort:
            return MaskState.UNUSABLE
        except InputError:
            return MaskState.EDITED
        # Format 1 has no digest, but hardly an edit leaves every volume as it was.
        unchanged = self.mask_sha256 is None and all(
            abs(volumes.get(name, -1) - volume) < 1e-6 for name, volume in self.volumes_ml.items()
        )
        return MaskState.AS_WRITTEN if unchanged else MaskState.EDITED

    def measure(self, mask: Path) -> dict[str, float]:
        labels = read_labels(mask)
        return volumes_ml(labels.voxels, self.regions, labels.grid.voxel_ml)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def roles_of(case: Case) -> dict[str, list[str]]:
    """Each channel's first files, with the volume where one file holds several."""
    roles = {
        channel: [f"{source.path.resolve()}#{source.volume or 0}" for source in sources]
        for channel, sources in case.channels.items()
    }
    return roles | ({"<brain mask>": [str(case.brain_mask.resolve())]} if case.brain_mask else {})


def inputs_of(case: Case) -> dict[str, list[int]]:
    paths = [path for sources in case.channels.values() for source in sources for path in source.files]
    paths += [case.brain_mask] if case.brain_mask else []
    return {
        str(path.resolve()): [path.stat().st_size, path.stat().st_mtime_ns] for path in paths if path.exists()
    }
