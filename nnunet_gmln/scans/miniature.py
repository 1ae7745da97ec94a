"""A coarse copy of a scan, on which its content is judged quickly and at one scale whatever the scanner's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import ndimage

from nnunet_gmln.scans.masks import border, bounding_box

_VOXEL_MM = 2.0
_SIDES = (32, 112)  # in voxels, whatever the header claims
_SURROUNDINGS_MM = 14
_THUMBNAIL_SIDE = 16


@dataclass(frozen=True)
class Miniature:
    channels: Sequence[np.ndarray]  # float32, of unit spread
    scanned: Sequence[np.ndarray]  # where each channel has signal
    voxel_mm: np.ndarray  # along the arrays' axes

    @classmethod
    def of(cls, channels: Sequence[np.ndarray], voxel_mm: Sequence[float] | np.ndarray) -> Self:
        """For channels on one grid that are zero where nothing was scanned."""
        box = bounding_box(np.logical_or.reduce([voxels != 0 for voxels in channels]))
        shape = np.array(channels[0][box].shape)
        factors = np.minimum(np.rint(_VOXEL_MM / np.asarray(voxel_mm)), shape // _SIDES[0])
        factors = np.maximum(factors, np.ceil(shape / _SIDES[1])).astype(int)
        small, scanned = [], []
        for voxels in channels:
            filled = _block_sums(voxels[box] != 0, factors, np.uint16) > 0.75 * factors.prod()
            sums = _block_sums(voxels[box], factors, np.float64 if voxels.itemsize > 4 else np.float32)
            values = sums[filled].astype(np.float64) if filled.any() else np.zeros(1)
            small.append(((sums - values.mean()) / (values.std() or 1) * filled).astype(np.float32))
            scanned.append(filled)
        return cls(small, scanned, factors * voxel_mm)

    def within(self, mask: np.ndarray) -> Self:
        return replace(self, scanned=[filled & mask for filled in self.scanned])

    def thumbnail(self) -> np.ndarray:
        """The first channel's detail as a short unit vector, nearly equal for two copies of one scan."""
        detail = ndimage.uniform_filter(self.details[0], np.maximum(1, np.array(self.details[0].shape) // 24))
        small = ndimage.zoom(detail, _THUMBNAIL_SIDE / np.array(detail.shape), order=1).ravel()
        return small / (np.linalg.norm(small) or 1)

    @cached_property
    def inner(self) -> list[np.ndarray]:
        """`scanned` without its surface, which all channels share once they are skull-stripped."""
        return [filled & ~border(filled) for filled in self.scanned]

    @cached_property
    def details(self) -> list[np.ndarray]:
        """Each voxel less the mean of its surroundings, which a scanner's shading does not change."""
        window = np.clip(2 * np.rint(_SURROUNDINGS_MM / self.voxel_mm / 2 - 0.5) + 1, 3, 9).astype(int)
        details = []
        for voxels, inner in zip(self.channels, self.inner, strict=True):
            total, count = (
                ndimage.uniform_filter(part, window, np.float32) for part in (voxels * inner, inner)
            )
            details.append((voxels - total / np.maximum(count, 1e-3)) * inner)
        return details


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Pearson's, and 0 where it is undefined."""
    if not first.size:
        return 0.0
    first, second = (each.ravel() - each.mean() for each in (first, second))
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1))


def _block_sums(voxels: np.ndarray, factors: np.ndarray, dtype: type) -> np.ndarray:
    for axis, factor in enumerate(factors):
        rows = np.moveaxis(voxels, axis, 0)
        end = len(rows) // factor * factor
        total: np.ndarray = rows[:end:factor].astype(dtype)
        for offset in range(1, factor):
            total += rows[offset:end:factor]
        voxels = np.moveaxis(total, 0, axis)
    return voxels
