"""Splits masks into lesions, and scores them lesion by lesion."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import cc3d
import numpy as np

from nnunet_gmln.evaluation.overlap import MaskComparer
from nnunet_gmln.scans.masks import Box, bounding_box, dilate

_NEIGHBOURS = [step for step in product((-1, 0, 1), repeat=3) if 1 <= np.abs(step).sum() <= 2]


@dataclass(frozen=True)
class Lesions:
    """Numbered lesions. Numbers follow the array's order and may have gaps."""

    mask: np.ndarray
    reach: np.ndarray  # each lesion's number, throughout its dilated extent

    @classmethod
    def group(cls, mask: np.ndarray, dilation: int) -> Self:
        """Parts whose dilations touch are one lesion."""
        box = bounding_box(mask, dilation)
        grown = np.ascontiguousarray(dilate(mask[box], dilation))
        numbered, count = cc3d.connected_components(grown, connectivity=26, return_N=True)
        reach = np.zeros(mask.shape, np.min_scalar_type(count))
        reach[box] = numbered
        return cls(mask, reach)

    @property
    def sizes(self) -> np.ndarray:
        """In voxels, by number."""
        return np.bincount(self.reach[self.mask], minlength=int(self.reach.max()) + 1)

    def larger_than(self, voxels: float) -> Self:
        sizes = self.sizes
        return self._renumbered(np.arange(len(sizes)) * (sizes > voxels))

    def joined_by(self, other: Self) -> Self:
        """Lesions that touch the same lesion of another tissue become one; each follows its first."""
        pairs = sorted(self._touching(other)) if self.reach.max() > 1 else []
        if len(pairs) < 2:
            return self
        numbers = np.arange(int(self.reach.max()) + 1)
        fresh = {
            bridge: len(numbers) + rank for rank, bridge in enumerate(dict.fromkeys(b for _, b in pairs))
        }
        for lesion, bridge in reversed(pairs):
            numbers[lesion] = fresh[bridge]
        return self._renumbered(numbers)

    def _renumbered(self, numbers: np.ndarray) -> Self:
        if np.array_equal(numbers, np.arange(len(numbers))):
            return self
        reach = numbers.astype(np.min_scalar_type(numbers.max())).take(self.reach)
        return type(self)(self.mask & (reach > 0), reach)

    def _touching(self, other: Self) -> set[tuple[int, int]]:
        box = bounding_box(other.mask, 1)
        contacts = np.argwhere(self.mask[box] & dilate(other.mask[box], 1))
        own, bridges = self.reach[box][tuple(contacts.T)], np.pad(other.reach[box] * other.mask[box], 1)
        return set().union(*(overlaps(own, bridges[tuple((contacts + step + 1).T)]) for step in _NEIGHBOURS))


def score_lesions(
    reference: Lesions,
    prediction: Lesions,
    compare: MaskComparer,
    *,
    is_scored: np.ndarray,
    counts_false_positives: bool,
) -> dict[str, float]:
    """Means over the scored reference lesions and the false positives, which count as missed.

    `is_scored` is indexed by the reference's numbers. What a lesion that is not scored matches is ignored.
    """
    predicted = prediction.reach * prediction.mask
    matches = defaultdict(list)
    for lesion, match in overlaps(reference.reach[prediction.mask], predicted[prediction.mask]):
        matches[lesion].append(match)
    false_positives = int(np.count_nonzero(prediction.sizes)) - len(set().union(*matches.values()))

    scored = np.flatnonzero(is_scored).tolist()
    found = [lesion for lesion in scored if lesion in matches]
    numbered = reference.reach * reference.mask
    reference_boxes, predicted_boxes = boxes_of(numbered), boxes_of(predicted)
    scores = [compare.missed] * (len(scored) - len(found) + false_positives * counts_false_positives)
    for lesion in found:
        box = enclosing([reference_boxes[lesion], *(predicted_boxes[match] for match in matches[lesion])])
        scores.append(compare(numbered[box] == lesion, np.isin(predicted[box], matches[lesion])))
    scores = scores or [compare.perfect]
    means = {f"lesion_{name}": math.fsum(each[name] for each in scores) / len(scores) for name in scores[0]}
    return means | {"tp": len(found), "fp": false_positives, "fn": len(scored) - len(found)}


def boxes_of(numbered: np.ndarray) -> np.ndarray:
    """By number, each lesion's lowest and highest coordinates."""
    inside = np.flatnonzero(numbered != 0)
    numbers = numbered.ravel()[inside]
    boxes = np.zeros((2, 3, int(numbers.max(initial=0)) + 1), np.intp)
    boxes[0] = max(numbered.shape)
    for axis, coordinates in enumerate(np.unravel_index(inside, numbered.shape)):
        np.minimum.at(boxes[0, axis], numbers, coordinates)
        np.maximum.at(boxes[1, axis], numbers, coordinates)
    return np.moveaxis(boxes, -1, 0)


def enclosing(boxes: Sequence[np.ndarray]) -> Box:
    """Around several of `boxes_of`."""
    return tuple(map(slice, np.min(boxes, axis=(0, 1)), np.max(boxes, axis=(0, 1)) + 1))


def overlaps(first: np.ndarray, second: np.ndarray) -> dict[tuple[int, int], int]:
    """How often each pair of non-zero numbers lies at equal positions."""
    both = (first > 0) & (second > 0)
    packed = first[both].astype(np.int64) << 32 | second[both].astype(np.int64)
    pairs, counts = (each.tolist() for each in np.unique(packed, return_counts=True))
    return {divmod(pair, 2**32): count for pair, count in zip(pairs, counts, strict=True)}
