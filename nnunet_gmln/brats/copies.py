"""Finds one scan that a dataset holds under two names, which would leak between folds."""

from collections.abc import Mapping

import numpy as np
from scipy.sparse.csgraph import connected_components

_SAME_SCAN = 0.7  # Real copies at another resolution correlate above 0.85, and two people below 0.4.


def groups_of_copies(thumbnails: Mapping[str, np.ndarray]) -> list[list[str]]:
    names, stacked = np.array(list(thumbnails)), np.stack(list(thumbnails.values()))
    count, group_of = connected_components(stacked @ stacked.T > _SAME_SCAN, directed=False)
    return [group for index in range(count) if len(group := names[group_of == index].tolist()) > 1]


def with_copies_joined(patients: Mapping[str, str], copies: list[list[str]]) -> dict[str, str]:
    """`patients` by case, with the patients of each group of copies made one."""
    joined = dict(patients)
    for group in copies:
        same = {joined[case] for case in group if case in joined}
        joined = {case: min(same) if patient in same else patient for case, patient in joined.items()}
    return joined
