"""Scores one predicted label map against its reference."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from nnunet_gmln.brats.editions import get_edition
from nnunet_gmln.brats.labels import as_labels, check_values
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.lesions import Lesions, score_lesions
from nnunet_gmln.evaluation.overlap import compare_masks, detection_rates, flat_scores
from nnunet_gmln.evaluation.protocols import Protocol, get_protocol
from nnunet_gmln.evaluation.surfaces import Spacing
from nnunet_gmln.scans.masks import bounding_box

Scores = dict[str, dict[str, float]]  # by region, then by metric


def evaluate_arrays(
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float] = (1, 1, 1),
    *,
    edition: str,
    protocol: str | None = None,
) -> Scores:
    """Scores two 3-D label maps in the edition's values; `spacing` is in mm, in the order of the axes."""
    reference, prediction = np.asarray(reference), np.asarray(prediction)
    if reference.ndim != 3 or reference.shape != prediction.shape or not reference.size:
        raise InputError(
            f"Expected two 3-D arrays of one shape, not {reference.shape} and {prediction.shape}."
        )
    if len(spacing) != 3 or not all(0 < size < math.inf for size in spacing):
        raise InputError(f"The spacing must be three positive sizes in mm, not {spacing}.")
    chosen = get_edition(edition)
    reference, prediction = as_labels(reference, "reference"), as_labels(prediction, "prediction")
    for side, labels in (("reference", reference), ("prediction", prediction)):
        check_values(labels, chosen.values, side, f"edition {chosen.name}", "check the edition")
    return score(reference, prediction, spacing, get_protocol(chosen, protocol))


def score(
    reference: np.ndarray, prediction: np.ndarray, spacing: Sequence[float], protocol: Protocol
) -> Scores:
    """Like `evaluate_arrays`, for checked integer label maps and any protocol."""
    shape, spacing = reference.shape, tuple(map(float, spacing))
    margin = max((rule.dilation for rule in protocol.lesion_rules.values()), default=0)
    box = bounding_box(reference | prediction, margin)
    reference, prediction = np.ascontiguousarray(reference[box]), np.ascontiguousarray(prediction[box])
    if not protocol.lesion_rules:
        return {
            region: _score_whole(
                _select(reference, values), _select(prediction, values), shape, spacing, protocol
            )
            for region, values in protocol.regions.items()
        }
    true, predicted = (
        _lesions(reference, protocol, predicted=False),
        _lesions(prediction, protocol, predicted=True),
    )
    return {
        region: _score_whole(true[region].mask, predicted[region].mask, shape, spacing, protocol)
        | _score_by_lesion(true[region], predicted[region], region, shape, spacing, protocol)
        for region in protocol.regions
    }


def _select(labels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    return reduce(np.logical_or, (labels == value for value in values), np.zeros(labels.shape, bool))


def _lesions(labels: np.ndarray, protocol: Protocol, *, predicted: bool) -> dict[str, Lesions]:
    found = {}
    for region, values in {**protocol.regions, **protocol.bridges}.items():
        rule, mask = protocol.lesion_rules[region], _select(labels, values)
        if not predicted:
            found[region] = Lesions.group(mask, rule.dilation)
        elif protocol.groups_predictions:
            found[region] = Lesions.group(mask, rule.dilation).larger_than(rule.threshold)
        else:
            found[region] = Lesions.group(mask, 0)
    return {
        region: reduce(Lesions.joined_by, (found[other] for other in protocol.joins.get(region, ())), lesions)
        for region, lesions in found.items()
    }


def _penalty(protocol: Protocol, shape: tuple[int, ...]) -> float:
    return protocol.penalty or math.hypot(*shape)


def _score_whole(
    reference: np.ndarray,
    prediction: np.ndarray,
    shape: tuple[int, ...],
    spacing: Spacing,
    protocol: Protocol,
) -> dict[str, float]:
    voxel_ml = math.prod(spacing) / 1000
    return {
        **compare_masks(
            reference, prediction, spacing, penalty=_penalty(protocol, shape), with_nsd=protocol.with_nsd
        ),
        **detection_rates(reference, prediction, math.prod(shape)),
        "reference_ml": int(np.count_nonzero(reference)) * voxel_ml,
        "prediction_ml": int(np.count_nonzero(prediction)) * voxel_ml,
    }


def _score_by_lesion(
    reference: Lesions,
    prediction: Lesions,
    region: str,
    shape: tuple[int, ...],
    spacing: Spacing,
    protocol: Protocol,
) -> dict[str, float]:
    penalty = _penalty(protocol, shape)
    return score_lesions(
        reference,
        prediction,
        partial(compare_masks, spacing=spacing, penalty=penalty, with_nsd=protocol.with_nsd),
        is_scored=reference.sizes * spacing[0] * spacing[1] * spacing[2]
        > protocol.lesion_rules[region].threshold,
        missed=flat_scores(0, penalty, protocol.with_nsd),
        perfect=flat_scores(1, 0, protocol.with_nsd),
    )
