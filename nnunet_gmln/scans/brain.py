"""Tells a skull-stripped brain from a head, and measures how much of it was scanned."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from scipy import ndimage

from nnunet_gmln.scans.masks import bounding_box
from nnunet_gmln.scans.miniature import Miniature

MAX_BRAIN_ML = 2400  # Adult brains with their fluid stay below 2,000 mL; heads are near 3,500.
CORE_DEPTH_MM = 10  # under the brain's surface

_SCALP_AND_SKULL_MM = 14
_BRAIN_HEIGHT_MM = 100  # from the top of the core, to leave out the face and the neck
_SCALP_AND_SKULL = 0.16  # The share of a head's width, from each side, in which they lie.
_FALL_INTO_BONE = 0.4  # Of the typical intensity. Stripped brains measure below 0.2, a head above 1.


@dataclass(frozen=True)
class Footprint:
    """The voxels of a channel that are not zero."""

    millilitres: float
    extent_mm: tuple[float, ...]
    flattest_end: float  # The area of its fullest outermost slice, as a share of its widest slice's.

    @classmethod
    def of(cls, voxels: np.ndarray, voxel_mm: np.ndarray) -> Self:
        filled = voxels != 0
        filled = filled[bounding_box(filled)].view(np.uint8)
        columns = filled.sum(axis=0, dtype=np.int32)
        areas = [
            np.array([np.count_nonzero(each) for each in filled]),
            columns.sum(axis=1),
            columns.sum(axis=0),
        ]
        flattest = max(max(area[0], area[-1]) / max(1, area.max()) for area in areas)
        millilitres = float(columns.sum() * voxel_mm.prod() / 1000)
        return cls(millilitres, tuple((filled.shape * voxel_mm).tolist()), float(flattest))


def has_scalp(t1: np.ndarray) -> bool:
    """For a T1 with a zero background."""
    return _sides_with_scalp(t1) >= 3


def core_of_head(miniature: Miniature) -> Miniature:
    """The part of an upright head that is surely brain."""
    tissue = np.logical_or.reduce(
        [
            scanned & (voxels > np.quantile(voxels[scanned], (0.02, 0.98)) @ (0.85, 0.15))
            for voxels, scanned in zip(miniature.channels, miniature.scanned, strict=True)
            if scanned.any()
        ]
    )
    head = np.stack([ndimage.binary_fill_holes(axial) for axial in ndimage.maximum_filter(tissue, 3)])
    core = deeper_than(head, _SCALP_AND_SKULL_MM + CORE_DEPTH_MM, miniature.voxel_mm)
    core[: max(0, bounding_box(core)[0].stop - round(_BRAIN_HEIGHT_MM / miniature.voxel_mm[0]))] = False
    return miniature.within(core)


def deeper_than(mask: np.ndarray, depth_mm: float, voxel_mm: np.ndarray) -> np.ndarray:
    return ndimage.distance_transform_edt(np.pad(mask, 1), voxel_mm)[1:-1, 1:-1, 1:-1] > depth_mm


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
