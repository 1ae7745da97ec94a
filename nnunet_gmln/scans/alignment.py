"""Whether the channels of a scan show the same anatomy in the same place.

Contrasts differ in what is bright, but their edges run the same way. How well they agree varies with the scanner, so
a channel is blamed if it agrees *better* once it is shifted, flipped or turned, or if it agrees in no such position.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import SimpleITK as sitk
from scipy import fft, ndimage
from scipy.spatial.transform import Rotation

from nnunet_gmln.scans.miniature import Miniature
from nnunet_gmln.scans.registration import register

# Agreement of real channels with their case's others: 0.1 to 0.6. With another person's, in any position: under 0.04.
_SAME_ANATOMY = 0.055
_WORTH_TURNING, _BEYOND_DOUBT = 0.2, 0.28
_CLEARLY_BETTER = 1.3
_MIN_VOXELS = 500
_NOTICED_MM, _REFUSED_MM = 3.5, 5.0
_NOTICED_DEGREES, _REFUSED_DEGREES = 4.0, 15.0  # BraTS itself has a T2 that is turned by 12.
_FLIPS = [axes for count in (1, 2, 3) for axes in combinations(range(3), count)]
_MIXED_AXES = list(combinations(range(3), 2))


@dataclass(frozen=True)
class Misalignment:
    channel: int
    shift_mm: float = 0.0
    degrees: float = 0.0
    flipped_axes: tuple[int, ...] = ()  # of the arrays
    unrelated: bool = False  # It agrees in no position.

    @property
    def is_slight(self) -> bool:
        moved_little = self.shift_mm < _REFUSED_MM and self.degrees < _REFUSED_DEGREES
        return moved_little and not (self.flipped_axes or self.unrelated)


def misalignments(miniature: Miniature) -> Iterator[Misalignment]:
    """Each channel that does not lie like the one which agrees best with the rest, and those that join it."""
    if len(miniature.channels) < 2 or min(map(np.count_nonzero, miniature.inner)) < _MIN_VOXELS:
        return
    edges = [_edges(*each) for each in zip(miniature.channels, miniature.inner, strict=True)]
    as_given = np.array([[np.vdot(first, second) for second in edges] for first in edges])
    together = [int(as_given.sum(axis=0).argmax())]
    remaining = [index for index in range(len(edges)) if index not in together]
    while remaining:
        channel = max(remaining, key=lambda index: as_given[index, together].sum())
        remaining.remove(channel)
        others = np.sum([edges[index] for index in together], axis=0)
        if found := _judge(miniature, channel, together[0], edges[channel], others / _norm(others)):
            yield found
        else:
            together.append(channel)


def agreement(miniature: Miniature) -> float:
    """Of the last channel's edges with the others', as they lie."""
    *others, last = (_edges(*each) for each in zip(miniature.channels, miniature.inner, strict=True))
    return float(np.mean([np.vdot(last, other) for other in others]))


def _judge(
    miniature: Miniature, channel: int, anchor: int, edges: np.ndarray, others: np.ndarray
) -> Misalignment | None:
    as_given = float(np.vdot(edges, others))
    if as_given > _BEYOND_DOUBT:
        return None
    beyond_chance = max(_SAME_ANATOMY, 5 / np.sqrt(np.count_nonzero(miniature.inner[channel])))
    search = _Search(others)
    spectrum = search.spectrum(edges)
    shifted, lag = search.best_shift(spectrum)
    candidates = [(shifted, Misalignment(channel, float(np.linalg.norm(lag * miniature.voxel_mm))))]
    for axes in _FLIPS:
        flipped = search.best_shift(_flipped(spectrum, axes))[0]
        candidates.append((flipped / _CLEARLY_BETTER, Misalignment(channel, flipped_axes=axes)))
    if max(fit for fit, _ in candidates) < _WORTH_TURNING:
        turned, found = _best_rigid_motion(miniature, channel, anchor)
        candidates.append((float(np.vdot(turned, others)) / _CLEARLY_BETTER, found))
    best_fit, best = max(candidates, key=lambda candidate: candidate[0])
    if best_fit < beyond_chance:
        return Misalignment(channel, unrelated=True)
    noticed = best.flipped_axes or best.shift_mm >= _NOTICED_MM or best.degrees >= _NOTICED_DEGREES
    return best if noticed and best_fit > _CLEARLY_BETTER * as_given else None


def _edges(voxels: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """Each edge's direction without its sign, as the five components of a traceless tensor; of length 1 in all."""
    gradient = np.stack(np.gradient(voxels)) * inner
    energy = np.einsum("i...,i...", gradient, gradient)
    typical = np.median(energy[inner][::7]) if inner.any() else 0
    z, y, x = gradient / np.sqrt(energy + np.float32(typical + 1e-12))
    tensor = np.stack([z * y, z * x, y * x, (y * y - x * x) / 2, (2 * z * z - y * y - x * x) / 12**0.5])
    # What all brains share, such as edges that follow the surface, varies slowly.
    tensor -= ndimage.uniform_filter(tensor, (1, 7, 7, 7)) / ndimage.uniform_filter(
        inner, 7, np.float32
    ).clip(1e-3)
    tensor *= inner
    return tensor / _norm(tensor)


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array)) or 1.0


class _Search:
    """The agreement with a reference under all shifts at once, as a circular correlation."""

    def __init__(self, reference: np.ndarray) -> None:
        self._shape = np.array([fft.next_fast_len(size, real=True) for size in reference.shape[1:]])
        self._reference = self.spectrum(reference).conj()

    def spectrum(self, edges: np.ndarray) -> np.ndarray:
        return fft.rfftn(edges, self._shape.tolist())

    def best_shift(self, spectrum: np.ndarray) -> tuple[float, np.ndarray]:
        by_lag = fft.irfftn((spectrum * self._reference).sum(axis=0), self._shape.tolist())
        lag = np.array(np.unravel_index(by_lag.argmax(), by_lag.shape))
        return float(by_lag.max()), np.minimum(lag, self._shape - lag)


def _flipped(spectrum: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The spectrum of the flipped edges, but for a shift."""
    # The last axis holds only half of the frequencies: flipping it is flipping the other two, conjugated.
    reversed_axes = tuple(axis + 1 for axis in (0, 1) if (axis in axes) != (2 in axes))
    flipped = (
        np.roll(np.flip(spectrum, reversed_axes), 1, reversed_axes) if reversed_axes else spectrum.copy()
    )
    for component, (first, second) in enumerate(_MIXED_AXES):
        if (first in axes) != (second in axes):
            flipped[component] *= -1
    return np.conjugate(flipped, out=flipped) if 2 in axes else flipped


def _best_rigid_motion(miniature: Miniature, channel: int, anchor: int) -> tuple[np.ndarray, Misalignment]:
    """The channel's edges once it is registered to the anchor, and how far that moved it."""

    def image(voxels: np.ndarray) -> sitk.Image:
        made = sitk.GetImageFromArray(voxels)
        made.SetSpacing(miniature.voxel_mm[::-1].tolist())
        return made

    fixed, moving = (
        image((miniature.channels[index] + 4).clip(0, 8) * miniature.scanned[index])
        for index in (anchor, channel)
    )
    start = sitk.Euler3DTransform()
    start.SetCenter(fixed.TransformContinuousIndexToPhysicalPoint([size / 2 for size in fixed.GetSize()]))
    region = image(ndimage.binary_erosion(miniature.inner[anchor], iterations=2).view(np.uint8))
    motion = register(fixed, moving, region, start, shrink_factors=(2, 1), samples=4000, iterations=40)
    moved = sitk.GetArrayFromImage(sitk.Resample(moving, fixed, motion))
    inner = sitk.Resample(
        image(miniature.inner[channel].view(np.uint8)), fixed, motion, sitk.sitkNearestNeighbor
    )
    angle = Rotation.from_matrix(np.reshape(motion.GetMatrix(), (3, 3))).magnitude()
    found = Misalignment(channel, float(np.linalg.norm(motion.GetTranslation())), float(np.degrees(angle)))
    return _edges(moved, sitk.GetArrayFromImage(inner) > 0), found
