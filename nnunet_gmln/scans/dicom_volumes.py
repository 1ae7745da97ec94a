"""Stacks the slices of a DICOM series, and refuses a stack that is not one whole, even volume.

SimpleITK's series reader takes files in any order, and spreads the slices evenly if one is missing. So the
order and the distances are checked here.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.dicom import Series
from nnunet_gmln.scans.grid import Grid
from nnunet_gmln.scans.volumes import MAX_VOXELS, Volume

_TOLERANCE = 0.1  # of the distance between slices
_POSITION = "0020|0032"
_EXPORT_AGAIN = "export the series again"


def read_series(series: Series) -> Volume:
    """The volume has the series' geometry and nothing else from its headers."""
    try:
        return _stack([(_open(path), path) for path in series.files])
    except InputError as error:
        raise InputError(f"{series.files[0].parent}: {series}: {error}") from None


def _open(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetImageIO("GDCMImageIO")
    reader.SetFileName(str(path))
    reader.SetOutputPixelType(sitk.sitkFloat32)  # Each slice may have a scale of its own.
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        raise InputError(f"{path.name} is cut short or damaged; {_EXPORT_AGAIN}") from None
    if reader.GetDimension() != 3 or reader.GetNumberOfComponents() != 1:
        raise InputError(f"{path.name} is not a grey-scale image")
    return reader


def _stack(parts: Sequence[tuple[sitk.ImageFileReader, Path]]) -> Volume:
    readers = [reader for reader, _ in parts]
    grids = list(map(Grid.of, readers))
    first = grids[0]
    if sum(np.prod(grid.size, dtype=float) for grid in grids) > MAX_VOXELS:
        raise InputError(f"it is past the limit of {MAX_VOXELS:,} voxels")
    if len(parts) == 1:
        if first.size[2] == 1:
            raise InputError(f"it has only one slice; {_EXPORT_AGAIN}")
        return Volume(_voxels(*parts[0]), first)
    for reader, grid in zip(readers, grids, strict=True):
        if not reader.HasMetaDataKey(_POSITION) or grid.size != (*first.size[:2], 1):
            raise InputError("its files are not slices of one size with a position each")
        if not np.allclose(
            [*grid.direction, *grid.spacing[:2]], [*first.direction, *first.spacing[:2]], atol=1e-3
        ):
            raise InputError("its slices are not parallel, or differ in their pixels' size")
    axes = np.reshape(first.direction, (3, 3))
    axes[:, 2] = np.cross(axes[:, 0], axes[:, 1])
    positions = np.array([grid.origin for grid in grids]) @ axes
    order = np.argsort(positions[:, 2])
    spacing = _even_spacing(positions[order], min(first.spacing[:2]))
    grid = replace(
        grids[order[0]],
        size=(*first.size[:2], len(parts)),
        spacing=(*first.spacing[:2], spacing),
        direction=tuple(axes.ravel().tolist()),
    )
    return Volume(np.concatenate([_voxels(*parts[index]) for index in order]), grid)


def _even_spacing(positions: np.ndarray, pixel_mm: float) -> float:
    """`positions` are sorted, and along the slices' own axes."""
    steps = np.diff(positions[:, 2])
    if steps.min() < 0.01:
        raise InputError(
            "it has several images at one position, such as two echoes or copies; keep one of each"
        )
    usual = np.quantile(steps, 0.5, method="lower")
    if np.abs(steps - usual).max() > _TOLERANCE * usual:
        gap = int(np.abs(steps - usual).argmax())
        raise InputError(
            f"a slice is missing: slices {gap + 1} and {gap + 2} lie {steps[gap]:.3g} mm apart, and others "
            f"{usual:.3g} mm; {_EXPORT_AGAIN}"
        )
    if np.ptp(positions[:, :2], axis=0).max() > pixel_mm / 2:
        raise InputError(
            "its slices are shifted against each other; convert it to NIfTI with a tool that corrects tilt"
        )
    return float(steps.mean())


def _voxels(reader: sitk.ImageFileReader, path: Path) -> np.ndarray:
    try:
        return sitk.GetArrayFromImage(reader.Execute())
    except RuntimeError:
        raise InputError(f"{path.name} is damaged, or compressed in an unknown way") from None
