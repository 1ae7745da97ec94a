"""Refuses runs that cannot be paired, and says what else is unequal between them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from nnunet_gmln.comparison.runs import Run
from nnunet_gmln.errors import InputError
from nnunet_gmln.results import logs

_CHOOSE = "Choose runs that go together with --runs."


@dataclass(frozen=True)
class Budget:
    steps: str | None
    batch: str | None
    patch: str | None
    spacing: str | None

    def differences(self, other: "Budget") -> list[str]:
        pairs = {
            field.name: (getattr(self, field.name), getattr(other, field.name)) for field in fields(self)
        }
        return [
            f"{name} {ours or 'unknown'} against {theirs or 'unknown'}"
            for name, (ours, theirs) in pairs.items()
            if ours != theirs or ours is None
        ]


def budget_of(run: Run, steps: Sequence[int | None]) -> Budget:
    """`steps` are those of each fold."""
    known = sorted(count for count in set(steps) if count is not None)
    configuration = run.folder.configuration
    return Budget(
        None if None in steps else " or ".join(f"{count:,}" for count in known),
        str(configuration["batch_size"]),
        "x".join(map(str, configuration["patch_size"])),
        "x".join(f"{size:.3g}" for size in configuration["spacing"]) + " mm",
    )


def folds_by_case(runs: Sequence[Run]) -> dict[str, int]:
    """The one split that all runs share."""
    first = runs[0]
    cases: dict[int, tuple[Run, Sequence[str]]] = {}
    trained: dict[int, tuple[Run, int]] = {}
    for run in runs:
        for key in ("labels", "regions_class_order"):
            if run.folder.dataset_json.get(key) != first.folder.dataset_json.get(key):
                raise InputError(f"{first.name} and {run.name} were trained with different {key}. {_CHOOSE}")
        for fold, own in run.folds.items():
            other, theirs = cases.setdefault(fold, (run, own))
            if odd := sorted(set(own) ^ set(theirs)):
                raise InputError(
                    f"{other.name} and {run.name} have different splits or cases, so they cannot be paired: "
                    f"only one has {odd[0]} in fold {fold}. {_CHOOSE}"
                )
            if logs.validates_on_training_cases(run.folder.fold(fold)):
                raise InputError(
                    f"Fold {fold} of {run.name} was trained on cases that it validates. {_CHOOSE}"
                )
            if (count := logs.training_cases(run.folder.fold(fold))) is not None:
                other, expected = trained.setdefault(fold, (run, count))
                if count != expected:
                    raise InputError(
                        f"{other.name} and {run.name} have different splits, so they cannot be paired: fold "
                        f"{fold} had {expected} training cases in one and {count} in the other. {_CHOOSE}"
                    )
    folds: dict[str, int] = {}
    for fold, (run, own) in sorted(cases.items()):
        for case in own:
            if folds.setdefault(case, fold) != fold:
                raise InputError(
                    f"{case} is in fold {folds[case]} of {cases[folds[case]][0].name} and in fold {fold} of "
                    f"{run.name}, so these are not one cross-validation. Choose with --runs or --folds."
                )
    return folds
