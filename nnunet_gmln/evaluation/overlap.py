"""Overlap and surface metrics of two 3-D boolean masks."""

import math

import numpy as np

from nnunet_gmln.evaluation.surfaces import NSD_TOLERANCES_MM, Spacing, hd95, surface_dice
from nnunet_gmln.scans.masks import bounding_box


class MaskComparer:
    """Dice, HD95 and, if asked for, surface Dice. `penalty` is the HD95 when exactly one mask is empty.

    It remembers its results, as a region is often a single lesion, or equal to another region.
    """

    def __init__(self, spacing: Spacing, *, penalty: float, with_nsd: bool) -> None:
        self._spacing, self._with_nsd = spacing, with_nsd
        self.missed, self.perfect = self._flat(0, penalty), self._flat(1, 0)
        self._known: dict[object, dict[str, float]] = {}

    def __call__(self, reference: np.ndarray, prediction: np.ndarray) -> dict[str, float]:
        if not all(filled := (reference.any(), prediction.any())):
            return self.missed if any(filled) else self.perfect
        box = bounding_box(reference | prediction)
        masks = reference[box], prediction[box]
        key = masks[0].shape, np.packbits(masks).tobytes()
        if key not in self._known:
            surface = surface_dice(*masks, self._spacing) if self._with_nsd else {}
            self._known[key] = {"dice": dice(*masks), "hd95": hd95(*masks, self._spacing), **surface}
        return self._known[key]

    def _flat(self, overlap: float, distance: float) -> dict[str, float]:
        surface = dict.fromkeys(NSD_TOLERANCES_MM, float(overlap)) if self._with_nsd else {}
        return {"dice": float(overlap), "hd95": float(distance), **surface}


def dice(reference: np.ndarray, prediction: np.ndarray) -> float:
    sizes = int(np.count_nonzero(reference)) + int(np.count_nonzero(prediction))
    return 2 * int(np.count_nonzero(reference & prediction)) / sizes


def detection_rates(reference: np.ndarray, prediction: np.ndarray, voxels: int) -> dict[str, float]:
    """Sensitivity and specificity, for masks cut from an image of `voxels` voxels. NaN where undefined."""
    positives, predicted = int(np.count_nonzero(reference)), int(np.count_nonzero(prediction))
    hits = int(np.count_nonzero(reference & prediction))
    negatives = voxels - positives
    return {
        "sensitivity": hits / positives if positives else math.nan if predicted else 1.0,
        "specificity": 1 - (predicted - hits) / negatives if negatives else math.nan,
    }
