"""What the values of one channel show by themselves: a mask, wrapped integers, or a few voxels far off the scale."""

from itertools import product

import numpy as np

_SAMPLED_SIDE = 64
_FEWEST_LEVELS = 12
_MIN_SAMPLES = 200
_INTEGER_LIMITS = (2**7 - 1, 2**8 - 1, 2**15 - 1, 2**16 - 1)
_MAX_EXTREME_VOXELS = 20_000


def sample_of(voxels: np.ndarray, background: float = 0) -> np.ndarray:
    """Evenly spread voxels that are not background."""
    sample = voxels[tuple(slice(None, None, 1 + size // _SAMPLED_SIDE) for size in voxels.shape)]
    return sample[sample != background].astype(np.float64)


def is_mask(voxels: np.ndarray, *, background_is_zero: bool) -> bool:
    sample = sample_of(voxels)
    if sample.size < _MIN_SAMPLES:  # A small lesion's label.
        sample = voxels[voxels != 0]
    counts = np.unique(sample, return_counts=True)[1]
    mostly_one_value = background_is_zero and counts.max(initial=0) > 0.6 * sample.size
    return sample.size >= _MIN_SAMPLES and (len(counts) <= _FEWEST_LEVELS or bool(mostly_one_value))


def has_wrapped(voxels: np.ndarray) -> bool:
    """Whether the values run into the limit of an integer type, and there border on the very darkest ones."""
    top = voxels.max()
    if not any(0.98 * limit < top <= limit for limit in _INTEGER_LIMITS):
        return False
    both = (voxels[..., 1:] != 0) & (voxels[..., :-1] != 0)
    first, second = voxels[..., 1:][both], voxels[..., :-1][both]
    if first.min(initial=0) > -0.98 * top and not _is_cut_off(first, top):
        return False
    low, middle = np.quantile(first[::3].astype(np.float64), (0.0002, 0.5))
    beside_brightest = np.minimum(first, second)[np.maximum(first, second) > top - 0.15 * (top - low)]
    depth = (beside_brightest - low) / (middle - low or 1)
    darkest, dark = np.histogram(depth.clip(0), (0, 0.35, 0.75))[0]
    return bool(darkest > 0.6 * max(int(dark), 10) and middle - low > 0.25 * (top - low))


def _is_cut_off(values: np.ndarray, top: float) -> bool:
    """A scan that was scaled to its type thins out towards the top instead, and a clipped one piles up there."""
    brightest = values[values > 0.98 * top]
    next_brightest = int(np.count_nonzero(values > 0.9 * top)) - len(brightest)
    is_dense = len(brightest) >= max(5, 2e-4 * len(values), 0.06 * next_brightest)
    return is_dense and bool(np.mean(brightest == top) < 0.4)


def without_extremes(voxels: np.ndarray, reach: float) -> tuple[np.ndarray, int]:
    """Gives voxels that lie `reach` times further out than all but 0.1% their neighbours' median, and counts them."""
    sample = sample_of(voxels)
    if sample.size < _MIN_SAMPLES:
        return voxels, 0
    share = min(0.05, max(0.001, 12 / sample.size))
    low, middle, high = np.quantile(sample, (share, 0.5, 1 - share))
    limit = reach * max(high - middle, middle - low, abs(middle) / 2)
    if middle - limit <= voxels.min() and voxels.max() <= middle + limit:
        return voxels, 0
    places = np.argwhere((voxels < middle - limit) | (voxels > middle + limit))
    if len(places) > _MAX_EXTREME_VOXELS:
        return voxels, 0
    around = (places[:, None] + list(product((-1, 0, 1), repeat=3))).clip(0, np.subtract(voxels.shape, 1))
    neighbours = voxels[tuple(np.moveaxis(around, -1, 0))].astype(np.float64)
    repaired = voxels.copy()
    repaired[tuple(places.T)] = np.median(
        np.where(abs(neighbours - middle) > limit, middle, neighbours), axis=1
    )
    return repaired, len(places)
