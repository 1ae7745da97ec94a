"""Where a volume's voxels lie in space, and moving arrays between storage orders of one grid."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import SimpleITK as sitk

# Headers hold float32 and some tools round them further; no real misregistration is this small.
_TOLERANCE_VOXELS = 0.02


@dataclass(frozen=True)
class Grid:
    """Geometry as SimpleITK, and so nnU-Net, reads it. Sizes are (x, y, z); arrays are indexed [z, y, x]."""

    size: tuple[int, ...]
    spacing: tuple[float, ...]
    origin: tuple[float, ...]
    direction: tuple[float, ...]

    @classmethod
    def of(cls, image: sitk.Image | sitk.ImageFileReader) -> Self:
        return cls(image.GetSize(), image.GetSpacing(), image.GetOrigin(), image.GetDirection())

    @property
    def orientation(self) -> str:
        return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(self.direction)

    @property
    def voxel_ml(self) -> float:
        return float(np.prod(self.spacing)) / 1000

    def image(self, voxels: np.ndarray) -> sitk.Image:
        image = sitk.GetImageFromArray(voxels)
        image.SetSpacing(self.spacing)
        image.SetOrigin(self.origin)
        image.SetDirection(self.direction)
        return image

    def oriented(self, orientation: str) -> Self:
        """The same points in another storage order, such as "RAS"."""
        return self.of(sitk.DICOMOrient(self.image(np.zeros(self.size[::-1], np.uint8)), orientation))

    def matches(self, other: "Grid") -> bool:
        """Whether both hold the same points, in whatever storage order."""
        steps = np.rint(np.linalg.solve(other._steps, self._steps))
        if not np.array_equal(steps @ steps.T, np.eye(3)):
            return False
        if not np.array_equal(np.abs(steps) @ self.size, other.size):
            return False
        corners = np.array(list(product(*((0, size - 1) for size in self.size))))
        expected = corners @ steps.T + (steps.sum(axis=1) < 0) * np.subtract(other.size, 1)
        found = np.linalg.solve(other._steps, (corners @ self._steps.T + self.origin - other.origin).T).T
        return bool(np.abs(found - expected).max() <= _TOLERANCE_VOXELS)

    def reorder(self, voxels: np.ndarray, target: "Grid") -> np.ndarray:
        """A view of `voxels`, which lie on this grid, in the storage order of a matching one."""
        steps = np.rint(np.linalg.solve(target._steps, self._steps))[::-1, ::-1]
        flipped = np.flatnonzero(steps.sum(axis=1) < 0)
        return np.flip(voxels.transpose(np.abs(steps).argmax(axis=1)), tuple(flipped))

    @property
    def _steps(self) -> np.ndarray:
        """Columns are the steps in mm from one voxel to the next."""
        return np.reshape(self.direction, (3, 3)) * self.spacing

    def __str__(self) -> str:
        size, spacing = ("x".join(f"{value:g}" for value in values) for values in (self.size, self.spacing))
        origin = ", ".join(f"{value + 0:g}" for value in self.origin)
        tilt = np.degrees(np.arccos(min(1, np.abs(np.reshape(self.direction, (3, 3))).max(axis=0).min())))
        tilted = f" tilted by {tilt:.1f} degrees" if tilt >= 0.05 else ""
        return f"{size} voxels of {spacing} mm, {self.orientation}{tilted}, origin ({origin})"
