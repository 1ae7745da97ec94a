"""Moves voxels between grids that need not share their points."""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from nnunet_gmln.scans.grid import Grid
from nnunet_gmln.scans.masks import Box


def isotropic(grid: Grid, voxel_mm: float) -> Grid:
    """Cubes that fill the same box, stored as near to LPS as its axes lie."""
    grid = grid.oriented("LPS")
    extent = np.multiply(grid.size, grid.spacing)
    size = np.maximum(np.floor(extent / voxel_mm + 1e-3), 1)
    origin = _moved(grid, (extent - grid.spacing - (size - 1) * voxel_mm) / 2)
    return Grid(tuple(map(int, size)), (voxel_mm,) * 3, origin, grid.direction)


def cropped(grid: Grid, box: Box) -> Grid:
    spans = [range(size)[part] for size, part in zip(grid.size, box[::-1], strict=True)]
    origin = _moved(grid, np.multiply([span.start for span in spans], grid.spacing))
    return replace(grid, size=tuple(map(len, spans)), origin=origin)


def resample(
    voxels: np.ndarray,
    grid: Grid,
    target: Grid,
    motion: sitk.Transform | None = None,
    *,
    extend: bool = False,
) -> np.ndarray:
    """Floats linearly, after averaging finer voxels; integers by the nearest voxel.

    What lies outside is 0, or with `extend` the nearest value.
    """
    is_float = voxels.dtype.kind == "f"
    image = grid.image(voxels.astype(np.float32, copy=False) if is_float else voxels)
    factors = np.clip(min(target.spacing) // np.multiply(grid.spacing, 0.9), 1, grid.size)
    if is_float and factors.max() > 1:
        image = sitk.BinShrink(image, factors.astype(int).tolist())
    resampled = sitk.Resample(
        image,
        target.size,
        motion or sitk.Transform(),
        sitk.sitkLinear if is_float else sitk.sitkNearestNeighbor,
        target.origin,
        target.spacing,
        target.direction,
        useNearestNeighborExtrapolator=extend,
    )
    return sitk.GetArrayFromImage(resampled)


def centre_of(weights: np.ndarray, grid: Grid) -> tuple[float, ...]:
    """The centre of mass, in the scanner's coordinates."""
    profiles = (weights.sum(axis=others, dtype=np.float64) for others in ((0, 1), (0, 2), (1, 2)))
    index = [profile @ np.arange(len(profile)) / (profile.sum() or 1) for profile in profiles]
    return _moved(grid, np.multiply(index, grid.spacing))


def _moved(grid: Grid, along_axes_mm: np.ndarray) -> tuple[float, ...]:
    return tuple((grid.origin + np.reshape(grid.direction, (3, 3)) @ along_axes_mm).tolist())
