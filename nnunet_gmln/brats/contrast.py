"""Catches permuted labels: over a dataset, enhancing tumour is the brightest label on T1ce."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from nnunet_gmln.brats.editions import Edition, Tissue, editions_named_by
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


def check_enhancing_is_brightest(brightness: Mapping[str, Mapping[int, float]], edition: Edition) -> None:
    """`brightness` holds `label_brightness` by case. Cases named after other editions are judged apart."""
    sources = defaultdict(list)
    for case in brightness:
        sources[editions_named_by(case)].append(case)
    for cases in sources.values():
        if value := brighter_than_enhancing([brightness[case] for case in cases], edition):
            raise InputError(
                f"In edition {edition.name} label {edition.labels[Tissue.ENHANCING]} is enhancing tumour, "
                f"but label {value} is clearly the brightest on T1ce (after any --relabel) in the cases "
                f"named like {cases[0]}. The labels seem to be permuted. {_FIX}"
            )


def brighter_than_enhancing(cases: Sequence[Mapping[int, float]], edition: Edition) -> int | None:
    """The label, if any, that on average clearly outshines the one called enhancing."""
    if not (enhancing := edition.labels.get(Tissue.ENHANCING)):
        return None
    leads = {}
    for value in set(edition.values) - {enhancing}:
        if paired := [case[value] - case[enhancing] for case in cases if {value, enhancing} <= set(case)]:
            leads[value] = fmean(paired)
        elif all(enhancing not in case for case in cases) and any(value in case for case in cases):
            # With no enhancing tumour at all, only a label that plainly enhances is suspect.
            leads[value] = fmean(case[value] for case in cases if value in case) - 1
    brightest = max(leads, key=leads.__getitem__, default=None)
    return brightest if brightest and leads[brightest] > _CLEARLY_BRIGHTER else None
