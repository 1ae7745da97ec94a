"""Cross-validation folds, as nnU-Net's splits_final.json holds them."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence

FOLDS = 5
_SEED = 12345

Splits = list[dict[str, list[str]]]


def split_by_patient(patients: Mapping[str, str]) -> Splits:
    """Folds of nearly equal size that keep each patient's cases together. None under five patients."""
    cases_of = defaultdict(list)
    for case in sorted(patients):
        cases_of[patients[case]].append(case)
    if len(cases_of) < FOLDS:
        return []
    # Python promises a stable sequence for random() only, not for shuffle().
    generator = random.Random(_SEED)
    folds: list[list[str]] = [[] for _ in range(FOLDS)]
    for cases in sorted(cases_of.values(), key=lambda cases: (-len(cases), generator.random())):
        min(folds, key=len).extend(cases)
    return [{"train": sorted(set(patients) - set(fold)), "val": sorted(fold)} for fold in folds]


def split_like_nnunet(cases: Sequence[str]) -> Splits:
    """The folds that nnU-Net draws by itself, by case. None under five cases."""
    from nnunetv2.utilities.crossval_split import generate_crossval_split

    if len(cases) < FOLDS:
        return []
    folds = generate_crossval_split(sorted(cases), seed=_SEED, n_splits=FOLDS)
    return [{side: list(map(str, members)) for side, members in fold.items()} for fold in folds]
