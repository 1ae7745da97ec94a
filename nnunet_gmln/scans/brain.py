"""Tells a skull-stripped brain from a head, and restores a zero background.

nnU-Net normalises within the voxels that are not zero, so anything else around the brain changes every value.
"""

from collections.abc import Sequence
from itertools import product

import cc3d
import numpy as np

from nnunet_gmln.scans.grid import Grid
from nnunet_gmln.scans.masks import bounding_box

_MAX_BRAIN_ML = 2400  # Adult brains with their fluid stay below 2,000 mL; heads are near 3,500.
_SCALP_AND_SKULL = 0.16  # The share of a head's width, from each side, in which they lie.
_SPECK_VOXELS = 27
_FALL_INTO_BONE = 0.4  # Of the typical intensity. Stripped brains measure below 0.2, a head above 1.


def background_of(voxels: np.ndarray) -> float | None:
    """The value that fills the corners of the volume, or None if they are noisy."""
    ends = [(slice(max(1, size // 10)), slice(-max(1, size // 10), None)) for size in voxels.shape]
    corners = np.stack([voxels[corner].ravel() for corner in product(*ends)])
    value = np.quantile(corners, 0.5, method="lower")
    return value.item() if np.median((corners == value).mean(axis=1)) >= 0.95 else None


def zero_backgrounds(channels: Sequence[np.ndarray], backgrounds: Sequence[float | None]) -> list[np.ndarray]:
    """Sets constant backgrounds to zero, sparing tissue that happens to have the same value."""
    if not any(backgrounds):
        return list(channels)
    blanks = [voxels == (value or 0) for voxels, value in zip(channels, backgrounds, strict=True)]
    everywhere = np.logical_and.reduce(blanks) & (len(blanks) > 1)
    cleaned = []
    for voxels, value, blank in zip(channels, backgrounds, blanks, strict=True):
        if value and (voxels < value).any() and (voxels > value).any():
            # What the other channels do not confirm is background only in large pieces.
            blank = everywhere | (cc3d.dust(blank & ~everywhere, _SPECK_VOXELS, connectivity=6) > 0)
        cleaned.append(np.where(blank, 0, voxels) if value else voxels)
    return cleaned


def sign_of_skull(voxels: np.ndarray, grid: Grid, *, is_t1: bool) -> str | None:
    """What shows that a scan with a zero background holds more than a brain, if anything does."""
    millilitres = np.count_nonzero(voxels != 0) * grid.voxel_ml
    if millilitres > _MAX_BRAIN_ML:
        return f"it fills {millilitres:,.0f} mL, and a brain less than {_MAX_BRAIN_ML:,}"
    if is_t1 and _sides_with_scalp(voxels) >= 3:
        return "a layer like scalp and skull surrounds the brain"
    return None


def _sides_with_scalp(t1: np.ndarray) -> int:
    """On how many of the six sides T1 falls on the way in, as it does from scalp to bone.

    In a stripped brain it rises: fluid, grey matter, white matter.
    """
    head = t1[bounding_box(t1 != 0)]
    sample = head[::2, ::2, ::2]
    if not sample.any():
        return 0
    dark, typical = np.quantile(sample[sample != 0].astype(np.float32), (0.01, 0.5))
    # Where all tissue is alike, noise must not pass for layers.
    scale = max(typical - dark, 0.5 * abs(typical), np.finfo(np.float32).tiny)
    sides = 0
    for axis, step in product(range(3), (1, -1)):
        profile = _inward_profile(np.moveaxis(head, axis, 0)[::step], dark) / scale
        sides += bool((np.maximum.accumulate(profile) - profile).max() > _FALL_INTO_BONE)
    return sides


def _inward_profile(head: np.ndarray, dark: float) -> np.ndarray:
    """The median intensity by depth under the surface, over the central rays along the first axis."""
    length, height, width = head.shape
    rays = head[:, height // 3 : height - height // 3, width // 3 : width - width // 3].reshape(length, -1)
    depths = (rays != 0).argmax(axis=0) + np.arange(int(_SCALP_AND_SKULL * length) + 1)[:, None]
    values = np.take_along_axis(rays, np.minimum(depths, length - 1), axis=0)
    return np.median(np.where(values == 0, dark, values), axis=1)
