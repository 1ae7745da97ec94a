"""How arrays lie: in the input, for the network, and for the reader that the model's plans name."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from nibabel import orientations

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.checking import Scan
from nnunet_gmln.scans.grid import Grid
from nnunet_gmln.scans.volumes import Volume


@dataclass(frozen=True)
class Layout:
    reader: str
    orientation: str | None  # of the training scans in memory; None if they were read as stored

    @classmethod
    def of(cls, reader: str, *, is_brain: bool) -> Self:
        if not reader.startswith(("SimpleITKIO", "NibabelIO")):
            raise InputError(f"The model reads its images with {reader}. Use nnUNetv2_predict for it.")
        as_brats_is_distributed = "LPS" if is_brain else None
        return cls(reader, "RAS" if reader.endswith("WithReorient") else as_brats_is_distributed)

    def for_network(self, scan: Scan) -> tuple[np.ndarray, dict[str, Any]]:
        """The channels and the properties that nnU-Net's preprocessing takes."""
        grid = self._network_grid(scan.grid)
        array = np.empty((len(scan.channels), *grid.size[::-1]), np.float32)
        for index, voxels in enumerate(scan.channels):
            array[index] = scan.grid.reorder(voxels, grid)
        return array, {"spacing": list(grid.spacing[::-1])}

    def as_input(self, array: np.ndarray, grid: Grid) -> np.ndarray:
        """A mask or probabilities from the network, in the storage order of `grid`."""
        return np.ascontiguousarray(self._network_grid(grid).reorder(array, grid))

    def as_the_reader_has_it(self, array: np.ndarray, template: Volume) -> tuple[np.ndarray, dict[str, Any]]:
        """An array that lies like `template`, and the properties with which the reader writes it back."""
        reorients = self.reader.endswith("WithReorient")
        if self.reader.startswith("NibabelIO"):
            affine = template.affine
            geometry: dict[str, Any] = {"original_affine": affine}
            turn = orientations.io_orientation(affine if reorients else np.eye(4))
            if reorients:
                geometry["reoriented_affine"] = affine @ orientations.inv_ornt_aff(turn, template.grid.size)
            spacing = [template.grid.spacing[axis] for axis in turn[:, 0].argsort()[::-1]]
            return orientations.apply_orientation(array.T, turn).T, {
                "nibabel_stuff": geometry,
                "spacing": spacing,
            }
        grid = template.grid.oriented("RAS") if reorients else template.grid
        geometry = {"spacing": grid.spacing, "origin": grid.origin, "direction": grid.direction}
        if reorients:
            geometry["original_orientation"] = template.grid.orientation
        return template.grid.reorder(array, grid), {
            "sitk_stuff": geometry,
            "spacing": list(grid.spacing[::-1]),
        }

    def _network_grid(self, grid: Grid) -> Grid:
        return grid.oriented(self.orientation) if self.orientation else grid
