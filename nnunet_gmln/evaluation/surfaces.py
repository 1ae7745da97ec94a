"""Distances between the surfaces of two non-empty 3-D boolean masks."""

from functools import lru_cache

import numpy as np
from scipy.spatial import KDTree
from surface_distance.lookup_tables import create_table_neighbour_code_to_surface_area

from nnunet_gmln.scans.masks import border

Spacing = tuple[float, ...]
NSD_TOLERANCES_MM = {"nsd_05": 0.5, "nsd_10": 1.0}

_BLOCK = 4  # voxels
_FEW_POINTS = 2000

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
    both = _border_distances(reference, prediction, spacing, within=1.01 * max(NSD_TOLERANCES_MM.values()))
    return {
        name: sum(float(np.mean(distances <= tolerance)) for distances in both) / (2 + 1e-8)
        for name, tolerance in NSD_TOLERANCES_MM.items()
    }


def pooled_surface_scores(
    reference: np.ndarray, prediction: np.ndarray, spacing: Spacing, tolerance: float
) -> tuple[float, float]:
    """HD95 as the percentile of both masks' border voxels together, and surface Dice."""
    both = _border_distances(reference, prediction, spacing)
    within = sum(float(np.mean(distances <= tolerance)) for distances in both) / 2
    return float(np.percentile(np.concatenate(both), 95)), within


def _border_distances(
    reference: np.ndarray, prediction: np.ndarray, spacing: Spacing, within: float = np.inf
) -> list[np.ndarray]:
    """From each mask's border voxels to the other's, in no order. Exact up to `within` mm, larger beyond."""
    borders, both = (border(reference), border(prediction)), []
    for source, target in (borders, borders[::-1]):
        points = _coordinates(source & ~target)
        apart = _length(points - _Targets(target, spacing).nearest(points, within), spacing)
        both.append(np.pad(apart, (0, int(np.count_nonzero(source)) - len(points))))
    return both


class _Targets:
    def __init__(self, mask: np.ndarray, spacing: Spacing) -> None:
        self._points, self._spacing = _coordinates(mask), spacing
        self._tree = KDTree(self._points * spacing, leafsize=64, balanced_tree=False, compact_nodes=False)

    def nearest(self, points: np.ndarray, within: float = np.inf) -> np.ndarray:
        """The nearest target of each point; just any target where none lies `within` that many mm."""
        _, indices = self._tree.query(points * self._spacing, distance_upper_bound=within)
        return self._points.take(indices, axis=0, mode="clip")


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
