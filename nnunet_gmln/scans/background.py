"""Restores a background of exactly zero around a brain.

nnU-Net normalises within the voxels that are not zero, so anything else around the brain changes every value.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import cc3d
import numpy as np

from nnunet_gmln.scans.masks import dilate
from nnunet_gmln.scans.values import sample_of

# As shares of the tissue's typical intensity.
_QUIET = 0.015  # Air, as a scanner records it, is noisier.
_FAINT = 0.08
_SPECK_VOXELS = 27
_MATTERS = 0.01  # of the brain's voxels


@dataclass(frozen=True)
class Background:
    level: float  # what fills the corners of the volume
    is_constant: bool
    is_quiet: bool
    typical: float  # how far tissue lies from the level
    darkest: float  # of the tissue
    share_below: float  # of the tissue, under the level

    @classmethod
    def of(cls, voxels: np.ndarray) -> Self:
        ends = [(slice(max(1, size // 10)), slice(-max(1, size // 10), None)) for size in voxels.shape]
        corners = np.stack([voxels[corner].ravel() for corner in product(*ends)]).astype(np.float64)
        level = float(np.quantile(corners, 0.5, method="lower"))
        noise = np.median(np.quantile(np.abs(corners - level), 0.95, axis=1, method="lower"))
        offsets = sample_of(voxels, level) - level
        if not offsets.size:
            return cls(level, True, True, 1.0, level, 0.0)
        tissue = offsets[np.abs(offsets) >= 0.05 * np.quantile(np.abs(offsets), 0.99)]
        typical = float(np.median(np.abs(tissue)))
        darkest = level + float(np.quantile(offsets, 0.001))
        return cls(level, noise == 0, noise <= _QUIET * typical, typical, darkest, float(np.mean(tissue < 0)))

    @property
    def is_shifted(self) -> bool:
        return abs(self.level) > _QUIET * self.typical

    @property
    def is_offset(self) -> bool:
        """Whether the level was added to the whole scan, rather than painted around the brain."""
        beyond_zero = self.level > 0 or self.darkest < 0.05 * self.level
        return self.is_shifted and self.darkest >= self.level and beyond_zero

    @property
    def lies_within_tissue(self) -> bool:
        return 0.1 < self.share_below < 0.9


def zero_constant_backgrounds(
    channels: Sequence[np.ndarray], backgrounds: Sequence[Background]
) -> list[np.ndarray]:
    """Spares tissue that happens to have the background's value."""
    levels = [background.level if background.is_constant else 0 for background in backgrounds]
    if not any(levels):
        return list(channels)
    blanks = [voxels == level for voxels, level in zip(channels, levels, strict=True)]
    everywhere = np.logical_and.reduce(blanks) & (len(blanks) > 1)
    cleaned = []
    for voxels, background, level, blank in zip(channels, backgrounds, levels, blanks, strict=True):
        if level and background.is_offset:
            voxels = voxels - np.float32(level)
        elif level:
            if background.darkest < level:
                # What the other channels do not confirm is background only in large pieces.
                blank = everywhere | (cc3d.dust(blank & ~everywhere, _SPECK_VOXELS, connectivity=6) > 0)
            voxels = np.where(blank, 0, voxels)
        cleaned.append(voxels)
    return cleaned


def without_strays(
    channels: Sequence[np.ndarray], backgrounds: Sequence[Background]
) -> list[np.ndarray] | None:
    """Clears ringing, halos and specks from around the brain. None if there are too few to matter."""
    levels = [
        background.level if background.is_shifted and not background.is_constant else 0
        for background in backgrounds
    ]

    def brain_in(parts: Sequence[np.ndarray]) -> np.ndarray:
        solid = np.zeros(parts[0].shape, bool)
        for voxels, background, level in zip(parts, backgrounds, levels, strict=True):
            solid |= voxels > level + _FAINT * background.typical
            if background.share_below > 0.1:
                solid |= voxels < level - _FAINT * background.typical
        solid = cc3d.dust(solid, max(2, int(np.count_nonzero(solid)) // 100), connectivity=6) > 0
        return (
            cc3d.largest_k(np.pad(~solid, 1, constant_values=True), 1, connectivity=6)[1:-1, 1:-1, 1:-1] == 0
        )

    coarse = [
        voxels[tuple(slice(None, None, 1 + size // 80) for size in voxels.shape)] for voxels in channels
    ]
    brain = brain_in(coarse)
    strays = np.logical_or.reduce([voxels != 0 for voxels in coarse]) & ~dilate(brain, 1)
    if not brain.any() or np.count_nonzero(strays) <= _MATTERS * np.count_nonzero(brain):
        return None
    brain = brain_in(channels)
    return [
        np.where(brain, voxels - np.float32(level) if level else voxels, 0)
        for voxels, level in zip(channels, levels, strict=True)
    ]


def with_dark_gaps(channels: Sequence[np.ndarray], backgrounds: Sequence[Background]) -> list[np.ndarray]:
    """In a z-scored channel zero is average tissue, so where it misses part of the brain, its tissue is lifted."""
    lifted = list(channels)
    for index, (voxels, background) in enumerate(zip(channels, backgrounds, strict=True)):
        if background.level == 0 and background.lies_within_tissue:
            fullest = max(map(np.count_nonzero, channels))
            if np.count_nonzero(voxels) < (1 - _MATTERS) * fullest:
                lifted[index] = np.where(voxels != 0, voxels - np.float32(1.05 * background.darkest), 0)
    return lifted
