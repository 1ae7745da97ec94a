"""Distances between the surfaces of two non-empty 3-D boolean masks."""

from functools import lru_cache, partial

import numpy as np
from scipy.spatial import KDTree
from surface_distance.lookup_tables import create_table_neighbour_code_to_surface_area

from nnunet_gmln.scans.masks import border

Spacing = tuple[float, ...]
NSD_TOLERANCES_MM = {"nsd_05": 0.5, "nsd_10": 1.0}

_BLOCK = 4  # voxels
_FEW_POINTS = 2000
_FEW_STEPS = 343

_surface_areas = lru_cache(maxsize=16)(create_table_neighbour_code_to_surface_area)


def hd95(reference: np.ndarray, prediction: np.ndarray, spacing: Spacing) -> float:
    """The larger of the two directed 95th percentiles of surface distance, weighted by area."""
    codes = _block_codes(reference), _block_codes(prediction)
    surfaces = [(each != 0) & (each != 255) for each in codes]
    return max(
        _directed_percentile(source, target, _surface_areas(spacing)[own[source]], spacing)
        for own, source, target in zip(codes, surfaces, surfaces[::-1], strict=True)
    )


def surface_dice(reference: np.ndarray, prediction: np.ndarray, spacing: Spacing) -> dict[str, float]:
    """The mean share of each mask's border voxels that lie within a tolerance of the other's."""
    reach = (1.01 * max(NSD_TOLERANCES_MM.values()) / np.array(spacing)).astype(int)
    measure = (
        partial(_nearby_distances, reach=reach) if np.prod(2.0 * reach + 1) <= _FEW_STEPS else _distances
    )
    both = [measure(source, target, spacing) for source, target in _borders(reference, prediction)]
    return {
        name: sum(float(np.mean(distances <= tolerance)) for distances in both) / (2 + 1e-8)
        for name, tolerance in NSD_TOLERANCES_MM.items()
    }


def pooled_surface_scores(
    reference: np.ndarray, prediction: np.ndarray, spacing: Spacing, tolerance: float
) -> tuple[float, float]:
    """HD95 as the percentile of both masks' border voxels together, and surface Dice."""
    both = [_distances(source, target, spacing) for source, target in _borders(reference, prediction)]
    within = sum(float(np.mean(distances <= tolerance)) for distances in both) / 2
    return float(np.percentile(np.concatenate(both), 95)), within


def _borders(reference: np.ndarray, prediction: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """In both orders."""
    first, second = border(reference), border(prediction)
    return [(first, second), (second, first)]


def _distances(source: np.ndarray, target: np.ndarray, spacing: Spacing) -> np.ndarray:
    """From each voxel of one mask to the other, in no order."""
    points = _coordinates(source & ~target)
    apart = _length(points - _Targets(target, spacing).nearest(points), spacing)
    return np.pad(apart, (0, int(np.count_nonzero(source)) - len(points)))


def _nearby_distances(
    source: np.ndarray, target: np.ndarray, spacing: Spacing, reach: np.ndarray
) -> np.ndarray:
    """Several times faster than `_distances`, but infinite past the tolerances, which lie within `reach` voxels."""
    source, target = (np.pad(mask, np.column_stack([reach, reach])) for mask in (source, target))
    steps = np.argwhere(np.ones(2 * reach + 1)) - reach
    lengths, points = _length(steps, spacing), np.flatnonzero(source)
    strides = np.array([target.shape[1] * target.shape[2], target.shape[2], 1])
    distances = np.full(len(points), np.inf)
    for index in np.argsort(-lengths):
        if lengths[index] <= max(NSD_TOLERANCES_MM.values()):
            distances[target.take(points + steps[index] @ strides)] = lengths[index]
    return distances


class _Targets:
    def __init__(self, mask: np.ndarray, spacing: Spacing) -> None:
        self._points, self._spacing = _coordinates(mask), spacing
        self._tree = KDTree(self._points * spacing, leafsize=64, balanced_tree=False, compact_nodes=False)

    def nearest(self, points: np.ndarray) -> np.ndarray:
        """The nearest target of each point."""
        return self._points.take(self._tree.query(points * self._spacing)[1], axis=0)


def _directed_percentile(
    source: np.ndarray, target: np.ndarray, areas: np.ndarray, spacing: Spacing
) -> float:
    """Exact, although most points are never looked up.

    One point of each block is. That bounds the distance of the others from both sides, and only those whose
    bounds leave open on which side of the percentile they lie need a search of their own.
    """
    points, targets = _coordinates(source), _Targets(target, spacing)
    if len(points) <= _FEW_POINTS:
        return _percentile(_length(points - targets.nearest(points), spacing), areas)
    blocks = np.ravel_multi_index(tuple((points // _BLOCK).T), source.shape)
    _, first, block_of = np.unique(blocks, return_index=True, return_inverse=True)
    probes = points[first]
    found = targets.nearest(probes)
    upper = np.where(target[source], 0, _length(points - found[block_of], spacing))
    lower = _length(probes - found, spacing)[block_of] - _length(points - probes[block_of], spacing) - 1e-9
    open_ = (upper > 0) & (upper >= _percentile(lower, areas)) & (lower <= _percentile(upper, areas))
    upper[open_] = _length(points[open_] - targets.nearest(points[open_]), spacing)
    return _percentile(upper, areas)


def _percentile(distances: np.ndarray, areas: np.ndarray) -> float:
    """The first distance at which 95% of the area is reached."""
    # The order of ties changes only the sum's rounding, which can matter for a few equal shapes.
    order = np.lexsort((areas, distances)) if len(areas) <= _FEW_POINTS else np.argsort(distances)
    share = np.cumsum(areas[order]) / np.sum(areas[order])
    return float(distances[order[np.searchsorted(share, 0.95)]])


def _block_codes(mask: np.ndarray) -> np.ndarray:
    """For each voxel corner, its 2x2x2 voxels as the bits of one byte, the first voxel highest."""
    codes = np.pad(mask, 1).view(np.uint8)
    codes = codes[:-1] * np.uint8(16) + codes[1:]
    codes = codes[:, :-1] * np.uint8(4) + codes[:, 1:]
    return codes[:, :, :-1] * np.uint8(2) + codes[:, :, 1:]


def _coordinates(mask: np.ndarray) -> np.ndarray:
    return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape))


def _length(steps: np.ndarray, spacing: Spacing) -> np.ndarray:
    """In mm. From whole steps, so that a distance of exactly one tolerance does not round past it."""
    offsets = steps * spacing
    return np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
