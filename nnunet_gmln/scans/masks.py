"""Operations on 3-D boolean masks, written as array shifts because SciPy's filters are many times slower."""

import numpy as np

Box = tuple[slice, ...]


def bounding_box(mask: np.ndarray, margin: int = 0) -> Box:
    """The box around all that is not zero, grown by `margin` within the image. Never empty."""
    if mask.flags.f_contiguous and not mask.flags.c_contiguous:
        return bounding_box(mask.T, margin)[::-1]
    plane = mask.max(axis=0)
    if not plane.any():
        return (slice(0, 1),) * 3
    spans = map(np.flatnonzero, (mask.max(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0)))
    return tuple(slice(max(0, span[0] - margin), span[-1] + 1 + margin) for span in spans)


def dilate(mask: np.ndarray, times: int) -> np.ndarray:
    """Dilates by the 18 neighbours, which are the union of a 3x3 square in each of the three planes."""
    for _ in range(times):
        along_first = _widen(mask, 0)
        mask = _widen(along_first, 1) | _widen(along_first | _widen(mask, 1), 2)
    return mask


def border(mask: np.ndarray) -> np.ndarray:
    """The voxels with a face neighbour outside the mask or the image."""
    outside = np.pad(~mask, 1, constant_values=True)
    exposed = _widen(outside, 0) | _widen(outside, 1) | _widen(outside, 2)
    return mask & exposed[1:-1, 1:-1, 1:-1]


def _widen(mask: np.ndarray, axis: int) -> np.ndarray:
    lower, upper = ((slice(None),) * axis + (part,) for part in (slice(-1), slice(1, None)))
    widened = mask.copy()
    widened[lower] |= mask[upper]
    widened[upper] |= mask[lower]
    return widened
