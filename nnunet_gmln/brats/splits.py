"""Cross-validation folds, as nnU-Net's splits_final.json holds them."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nnunet_gmln.brats.record import Record
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json
from nnunet_gmln.scans.patients import patient_of

SPLITS_FILE = "splits_final.json"
FOLDS = 5
_SEED = 12345

Splits = list[dict[str, list[str]]]


def stored_splits(*folders: Path | None) -> Splits | None:
    """From the first of the dataset's folders that has them."""
    for path in (folder / SPLITS_FILE for folder in folders if folder):
        if path.is_file():
            splits = read_json(path, list)
            if not all(
                isinstance(fold, dict) and _lists_cases(fold.get(side))
                for fold in splits
                for side in ("train", "val")
            ):
                raise InputError(f'{path} must list folds, each with the cases of "train" and "val".')
            return splits
    return None


def _lists_cases(side: object) -> bool:
    return isinstance(side, list) and all(isinstance(case, str) for case in side)


def patients_of(cases: Iterable[str], dataset_json: Mapping[str, Any]) -> dict[str, str]:
    """By case: as import recorded them, or else as the names tell."""
    known = record.patients if (record := Record.of(dataset_json)) else {}
    return {case: known.get(case) or patient_of(case) for case in cases}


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
