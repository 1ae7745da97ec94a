"""Catches permuted labels: over a dataset, enhancing tumour is the brightest label on T1ce."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from nnunet_gmln.brats.editions import Edition, Tissue
from nnunet_gmln.errors import InputError

_CLEARLY_BRIGHTER = 0.25  # standard deviations of the brain's intensity
_MIN_VOXELS = 10
_FIX = (
    "Check --edition, or map the labels with --relabel (such as 1:3,2:1,3:2). "
    "If they are right as they are, give --trust-labels."
)


def label_brightness(t1ce: np.ndarray, labels: np.ndarray) -> dict[int, float]:
    """Each label's mean intensity, in standard deviations above the brain's mean."""
    brain = t1ce[t1ce != 0].astype(np.float32)
    marked = labels != 0
    values = labels[marked]
    counts, sums = np.bincount(values), np.bincount(values, t1ce[marked])
    mean, deviation = brain.mean(), brain.std() or 1
    return {
        value: float((sums[value] / count - mean) / deviation)
        for value, count in enumerate(counts)
        if count >= _MIN_VOXELS
    }


def check_enhancing_is_brightest(brightness: Sequence[Mapping[int, float]], edition: Edition) -> None:
    """`brightness` holds `label_brightness` of every labelled case, in the edition's values."""
    enhancing = edition.labels[Tissue.ENHANCING]
    leads = {}
    for value in set(edition.values) - {enhancing}:
        if paired := [
            case[value] - case[enhancing] for case in brightness if {value, enhancing} <= set(case)
        ]:
            leads[value] = fmean(paired)
        elif not any(enhancing in case for case in brightness):
            # With no enhancing tumour at all, only a label that plainly enhances is suspect.
            alone = [case[value] for case in brightness if value in case]
            leads[value] = fmean(alone) - 1 if alone else 0
    if leads and max(leads.values()) > _CLEARLY_BRIGHTER:
        raise InputError(
            f"In edition {edition.name} label {enhancing} is enhancing tumour, but label "
            f"{max(leads, key=leads.__getitem__)} is clearly the brightest on T1ce (after any --relabel). "
            f"The labels seem to be permuted. {_FIX}"
        )
