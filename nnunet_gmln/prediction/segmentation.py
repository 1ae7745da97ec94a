"""The result for one scan."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nibabel.nifti1 import Nifti1Image

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import atomic
from nnunet_gmln.scans.names import is_volume
from nnunet_gmln.scans.volumes import Volume, write_volume


@dataclass(frozen=True)
class Segmentation:
    """`mask` and `probabilities` lie as the input does.

    For files and SimpleITK images they are indexed [z, y, x], like `sitk.GetArrayFromImage`. For nibabel images
    and arrays they are indexed [x, y, z]. `probabilities` has one more axis in front, for the regions or classes.
    """

    labels: Volume  # the mask [z, y, x] on the input's grid
    probabilities: np.ndarray | None
    volumes_ml: dict[str, float]
    flags: tuple[str, ...]  # why the mask is less certain than usual
    repairs: tuple[str, ...]  # harmless faults of the input that were undone
    x_first: bool = False

    @property
    def mask(self) -> np.ndarray:
        return self.labels.voxels.T if self.x_first else self.labels.voxels

    def to_sitk(self) -> sitk.Image:
        return self.labels.grid.image(self.labels.voxels)

    def to_nibabel(self) -> Nifti1Image:
        voxels = self.labels.voxels.T
        return Nifti1Image(voxels, self.labels.affine, self.labels.header, dtype=voxels.dtype)

    def save(self, path: str | PathLike[str]) -> None:
        if not is_volume(Path(path).name):
            raise InputError(f"{path}: a mask's name ends in .nii.gz, .nii, .nrrd or .mha.")
        with atomic(Path(path)) as draft:
            write_volume(draft, self.labels.voxels, self.labels, self.labels.edition)
