"""Where a volume's voxels lie in space, and moving arrays between storage orders of one grid."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Self

import numpy as np
import SimpleITK as sitk

from nnunet_gmln.errors import InputError

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # from nibabel's world to SimpleITK's, and back

# Headers hold float32 and some tools round them further; no real misregistration is this small.
_TOLERANCE_VOXELS = 0.02
_RIGHT_ANGLE, _TINY_SHEAR = 1e-4, 0.01  # as cosines; the first is SimpleITK's limit


@dataclass(frozen=True)
class Grid:
    """Geometry as SimpleITK, and so nnU-Net, reads it. Sizes are (x, y, z); arrays are indexed [z, y, x]."""

    size: tuple[int, ...]
    spacing: tuple[float, ...]
    origin: tuple[float, ...]
    direction: tuple[float, ...]
    slack: float = field(default=0.0, compare=False)  # voxels by which evening out a shear moved a corner

    @classmethod
    def of(cls, image: sitk.Image | sitk.ImageFileReader) -> Self:
        return cls(image.GetSize(), image.GetSpacing(), image.GetOrigin(), image.GetDirection())

    @classmethod
    def from_affine(
        cls, size: Sequence[int], affine: np.ndarray, spacing: Sequence[float] | None = None
    ) -> Self:
        """From nibabel's matrix, which maps (x, y, z) indices to millimetres towards right, anterior and superior."""
        if np.shape(affine) != (4, 4) or not np.isfinite(affine).all() or not np.linalg.det(affine[:3, :3]):
            raise InputError("its affine is not an invertible 4x4 matrix of numbers")
        placed = RAS_TO_LPS @ affine
        sides = np.linalg.norm(placed[:3, :3], axis=0)
        direction, slack = placed[:3, :3] / sides, 0.0
        if (shear := _shear(affine)) > _TINY_SHEAR:
            raise InputError(
                f"its axes are sheared by {np.degrees(np.arcsin(min(shear, 1))):.1f} degrees, so its directions are "
                "not orthonormal; resample it to a regular grid"
            )
        if shear > _RIGHT_ANGLE:
            left, _, right = np.linalg.svd(direction)
            direction, slack = left @ right, float(shear * np.linalg.norm(sides * size) / sides.min())
        geometry = (sides if spacing is None else np.array(spacing), placed[:3, 3], direction.ravel())
        spacing, origin, cosines = (tuple(each.tolist()) for each in geometry)
        return cls(tuple(size), spacing, origin, cosines, slack)

    @staticmethod
    def has_right_angles(affine: np.ndarray) -> bool:
        return _shear(affine) <= _RIGHT_ANGLE

    @property
    def affine(self) -> np.ndarray:
        return RAS_TO_LPS @ np.vstack([np.column_stack([self._steps, self.origin]), (0, 0, 0, 1)])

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
        if orientation == self.orientation:
            return self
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
        return bool(np.abs(found - expected).max() <= _TOLERANCE_VOXELS + self.slack + other.slack)

    def reorder(self, voxels: np.ndarray, target: "Grid") -> np.ndarray:
        """A view of `voxels`, whose last three axes lie on this grid, in the storage order of a matching one."""
        steps = np.rint(np.linalg.solve(target._steps, self._steps))[::-1, ::-1]
        flipped = np.flatnonzero(steps.sum(axis=1) < 0)
        return np.flip(
            np.moveaxis(voxels, np.abs(steps).argmax(axis=1) - 3, (-3, -2, -1)), tuple(flipped - 3)
        )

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


def _shear(affine: np.ndarray) -> float:
    """The largest cosine between two of its axes."""
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0).clip(np.finfo(float).tiny)
    return float(np.abs(axes.T @ axes - np.eye(3)).max())
