"""Overlap and surface metrics of two 3-D boolean masks."""

import math

import numpy as np

from nnunet_gmln.evaluation.surfaces import NSD_TOLERANCES_MM, Spacing, hd95, surface_dice
from nnunet_gmln.scans.masks import bounding_box


def compare_masks(
    reference: np.ndarray, prediction: np.ndarray, spacing: Spacing, *, penalty: float, with_nsd: bool
) -> dict[str, float]:
    """Dice, HD95 and, if asked for, surface Dice. `penalty` is the HD95 when exactly one mask is empty."""
    sizes = int(np.count_nonzero(reference)), int(np.count_nonzero(prediction))
    if not all(sizes):
        return flat_scores(0, penalty, with_nsd) if any(sizes) else flat_scores(1, 0, with_nsd)
    box = bounding_box(reference | prediction)
    reference, prediction = reference[box], prediction[box]
    scores = {
        "dice": 2 * int(np.count_nonzero(reference & prediction)) / sum(sizes),
        "hd95": hd95(reference, prediction, spacing),
    }
    return scores | (surface_dice(reference, prediction, spacing) if with_nsd else {})


def flat_scores(overlap: float, distance: float, with_nsd: bool) -> dict[str, float]:
    """The scores where there is nothing to measure."""
    surface = dict.fromkeys(NSD_TOLERANCES_MM, float(overlap)) if with_nsd else {}
    return {"dice": float(overlap), "hd95": float(distance), **surface}


def detection_rates(reference: np.ndarray, prediction: np.ndarray, voxels: int) -> dict[str, float]:
    """Sensitivity and specificity, for masks cut from an image of `voxels` voxels. NaN where undefined."""
    positives, predicted = int(np.count_nonzero(reference)), int(np.count_nonzero(prediction))
    hits = int(np.count_nonzero(reference & prediction))
    negatives = voxels - positives
    return {
        "sensitivity": hits / positives if positives else math.nan if predicted else 1.0,
        "specificity": 1 - (predicted - hits) / negatives if negatives else math.nan,
    }
