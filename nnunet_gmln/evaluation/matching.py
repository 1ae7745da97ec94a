"""Scores as the 2026 server gives them: lesions are matched one to one, without dilation.

The values are those of the package BraTS-evaluation, oddities included; docs/evaluation.md lists them.
"""

import math

import cc3d
import numpy as np
from scipy.optimize import linear_sum_assignment

from nnunet_gmln.evaluation.lesions import boxes_of, enclosing, overlaps
from nnunet_gmln.evaluation.overlap import dice
from nnunet_gmln.evaluation.protocols import SmallLesions
from nnunet_gmln.evaluation.surfaces import Spacing, pooled_surface_scores

_LEAST_DICE = 1e-6  # of a match
_MOST_PAIRS = 10**7
_LESION_METRICS = ("lesion_dice", "lesion_hd95", "lesion_nsd")


def score_one_to_one(
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Spacing,
    penalty: float,
    small: SmallLesions | None,
) -> dict[str, float]:
    """For the boolean masks of one region. NaN where the server has no value."""
    # The server's arrays have z first. That decides between equal matches, and it leaves x first in the spacing.
    reference, prediction = np.ascontiguousarray(reference.T), np.ascontiguousarray(prediction.T)
    true, predicted = (cc3d.connected_components(mask, connectivity=26) for mask in (reference, prediction))
    sizes, predicted_sizes = np.bincount(true[reference]), np.bincount(predicted[prediction])
    lesions, offered = (max(len(each) - 1, 0) for each in (sizes, predicted_sizes))
    true_boxes, predicted_boxes = boxes_of(true), boxes_of(predicted)
    found = {}
    for lesion, match in _best_matches(overlaps(true, predicted), sizes, predicted_sizes):
        box = enclosing([true_boxes[lesion], predicted_boxes[match]])
        masks = true[box] == lesion, predicted[box] == match
        found[lesion] = (dice(*masks), *pooled_surface_scores(*masks, spacing, min(spacing)))
    missed, invented = (0.0, penalty, 0.0), offered - len(found)

    nothing = missed if lesions or offered else (math.nan,) * 3
    whole = nothing
    if found:
        whole = (dice(reference, prediction), *pooled_surface_scores(reference, prediction, (1, 1, 1), 0.5))
    scores = dict(zip(("dice", "hd95", "nsd_05"), whole, strict=True))
    scores |= {"tp": len(found), "fp": invented, "fn": lesions - len(found)}
    scores["lesion_f1"] = _f1(len(found), lesions, invented) if lesions or offered else math.nan
    averaged = list(found.values()) or [nothing]
    if small:
        is_large = sizes * math.prod(spacing) >= small.mm3
        large = [found.get(lesion, missed) for lesion in range(1, lesions + 1) if is_large[lesion]]
        little = [found.get(lesion, missed) for lesion in range(1, lesions + 1) if not is_large[lesion]]
        averaged = large + [missed] * invented if large else [(math.nan,) * 3]
        for name, group in (("large_lesion_f1", large), ("small_lesion_f1", little)):
            hits = sum(overlap >= small.dice for overlap, *_ in group)
            scores[name] = _f1(hits, len(group), invented) if group else math.nan
    return scores | dict(zip(_LESION_METRICS, np.mean(averaged, axis=0).tolist(), strict=True))


def _best_matches(
    shared: dict[tuple[int, int], int], sizes: np.ndarray, predicted_sizes: np.ndarray
) -> list[tuple[int, int]]:
    """The pairs with the largest sum of Dice."""
    if not shared:
        return []
    # Lesions that overlap nothing only sway the choice between equal sums, so masks of noise can do without.
    lesions, matches = (
        np.arange(1, len(own)) if len(sizes) * len(predicted_sizes) <= _MOST_PAIRS else np.unique(overlapping)
        for own, overlapping in zip((sizes, predicted_sizes), zip(*shared, strict=True), strict=True)
    )
    costs = np.full((len(lesions), len(matches)), 1 + _LEAST_DICE)
    for (lesion, match), count in shared.items():
        if (overlap := 2 * count / (sizes[lesion] + predicted_sizes[match])) >= _LEAST_DICE:
            costs[lesions.searchsorted(lesion), matches.searchsorted(match)] = 1 - overlap
    best = zip(*linear_sum_assignment(costs), strict=True)
    return [(int(lesions[row]), int(matches[column])) for row, column in best if costs[row, column] < 1]


def _f1(hits: int, lesions: int, invented: int) -> float:
    return 2 * hits / (hits + lesions + invented)
