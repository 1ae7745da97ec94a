"""Scores one predicted label map against its reference."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from nnunet_gmln.brats.editions import get_edition
from nnunet_gmln.brats.labels import as_labels, check_values
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.lesions import Lesions, score_lesions
from nnunet_gmln.evaluation.matching import score_one_to_one
from nnunet_gmln.evaluation.overlap import MaskComparer, detection_rates
from nnunet_gmln.evaluation.protocols import Protocol, get_protocol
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
    voxel_mm3, penalty = math.prod(spacing), protocol.penalty or math.hypot(*shape)
    margin = max((rule.dilation for rule in protocol.lesion_rules.values()), default=0)
    box = bounding_box(reference | prediction, margin)
    reference, prediction = np.ascontiguousarray(reference[box]), np.ascontiguousarray(prediction[box])
    compare = MaskComparer(spacing, penalty=penalty, with_nsd=protocol.with_nsd)
    true, predicted = lesions_of(reference, protocol), lesions_of(prediction, protocol, voxel_mm3)

    scores = {}
    for region, values in protocol.regions.items():
        if protocol.lesion_rules:
            masks = true[region].mask, predicted[region].mask
            found = compare(*masks) | score_lesions(
                true[region],
                predicted[region],
                compare,
                is_scored=true[region].sizes * spacing[0] * spacing[1] * spacing[2]
                > protocol.lesion_rules[region].threshold,
                counts_false_positives=protocol.counts_false_positives,
            )
        else:
            masks = _select(reference, values), _select(prediction, values)
            if protocol.one_to_one:
                own = bounding_box(masks[0] | masks[1])
                found = score_one_to_one(
                    masks[0][own], masks[1][own], spacing, penalty, protocol.small_lesions
                )
            else:
                found = compare(*masks)
        scores[region] = {
            **found,
            **detection_rates(*masks, math.prod(shape)),
            "reference_ml": int(np.count_nonzero(masks[0])) * (voxel_mm3 / 1000),
            "prediction_ml": int(np.count_nonzero(masks[1])) * (voxel_mm3 / 1000),
        }
    return scores


def lesions_of(
    labels: np.ndarray, protocol: Protocol, predicted_voxel_mm3: float | None = None
) -> dict[str, Lesions]:
    """By region, if the protocol groups lesions by dilation. Only a prediction comes with its voxel's volume."""
    found = {}
    for region, values in ({**protocol.regions, **protocol.bridges} if protocol.lesion_rules else {}).items():
        rule, mask = protocol.lesion_rules[region], _select(labels, values)
        if predicted_voxel_mm3 is None:
            found[region] = Lesions.group(mask, rule.dilation)
        elif protocol.groups_predictions:
            voxels = rule.threshold / (predicted_voxel_mm3 if protocol.erases_by_volume else 1)
            found[region] = Lesions.group(mask, rule.dilation).larger_than(voxels)
        else:
            found[region] = Lesions.group(mask, 0)
    return {
        region: reduce(Lesions.joined_by, (found[other] for other in protocol.joins.get(region, ())), lesions)
        for region, lesions in found.items()
    }


def _select(labels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    return reduce(np.logical_or, (labels == value for value in values), np.zeros(labels.shape, bool))
