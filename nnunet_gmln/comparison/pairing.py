"""Refuses runs that cannot be paired, gives each its baseline, and says what is unequal between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from nnunet_gmln.comparison.cache import Cache
from nnunet_gmln.comparison.costs import checkpoint_facts
from nnunet_gmln.comparison.methods import Method
from nnunet_gmln.comparison.runs import Run
from nnunet_gmln.errors import InputError
from nnunet_gmln.results import logs
from nnunet_gmln.results.basis import BOUND_TO_THE_WEIGHTS, Basis, setup_changes, setup_of, some_of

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


def choose_baselines(budgets: Mapping[Method, Budget], named: Method | None) -> dict[Method, Method]:
    """Stock with the method's own budget if there is one, else the stock that the most share a budget with."""

    def preference(method: Method) -> tuple[int, ...]:
        run = method.first
        is_plain = run.folder.configuration_name == "3d_fullres" and run.network == "PlainConvUNet"
        return is_plain, list(budgets.values()).count(budgets[method]), len(run.folds)

    stocks = (
        [named]
        if named
        else sorted((m for m in budgets if m.first.contender == "stock"), key=preference)[::-1]
    )
    chosen = {}
    for method in budgets if stocks else ():
        alike = next((stock for stock in stocks if budgets[stock] == budgets[method]), method)
        if method is not stocks[0]:
            chosen[method] = stocks[0] if alike is method else alike
    return chosen


def folds_by_case(runs: Sequence[Run]) -> dict[str, int]:
    """The one split that all runs share."""
    first = runs[0]
    cases: dict[int, tuple[Run, Sequence[str]]] = {}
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
    for fold in cases:
        _check_training_cases(fold, [run for run in runs if fold in run.folds])
    folds: dict[str, int] = {}
    for fold, (run, own) in sorted(cases.items()):
        for case in own:
            if folds.setdefault(case, fold) != fold:
                raise InputError(
                    f"{case} is in fold {folds[case]} of {cases[folds[case]][0].name} and in fold {fold} of "
                    f"{run.name}, so these are not one cross-validation. Choose with --runs or --folds."
                )
    return folds


def check_folds_agree(run: Run, cache: Cache) -> None:
    """The folds share one dataset.json and plans.json, which stock's trainer replaces whenever a fold starts."""
    setup = setup_of(run.folder.plans, run.folder.configuration_name, run.folder.dataset_json)
    recorded = {
        fold.name: own
        for fold in run.finished
        if (own := basis.setup if (basis := fold.basis()) else checkpoint_facts(fold, cache).get("setup"))
    }
    for name, own in recorded.items():
        if changed := setup_changes(own, setup, BOUND_TO_THE_WEIGHTS):
            raise InputError(
                f"Fold {name} of {run.name} was trained with other {', '.join(changed)} than "
                f"{run.folder.path} now states. Train that fold anew, or choose with --runs or --folds."
            )
        if changed := setup_changes(own, recorded[min(recorded)]):
            raise InputError(
                f"Folds {min(recorded)} and {name} of {run.name} differ in their {', '.join(changed)}, so they "
                "are not one cross-validation. Train one anew, or choose with --runs or --folds."
            )


def _check_training_cases(fold: int, runs: Sequence[Run]) -> None:
    """By what each fold recorded, or else by its log."""
    recorded: tuple[Run, Basis] | None = None
    counted: tuple[Run, int] | None = None
    for run in runs:
        own = run.folder.fold(fold)
        basis = own.basis()
        leaked = basis.training.keys() & run.folds[fold] if basis else ()
        if leaked or (not basis and logs.validates_on_training_cases(own)):
            which = f" ({some_of(leaked)})" if leaked else ""
            raise InputError(
                f"Fold {fold} of {run.name} was trained on cases that it validates{which}. {_CHOOSE}"
            )
        if basis:
            recorded = recorded or (run, basis)
            if changes := basis.case_changes(recorded[1]):
                raise InputError(
                    f"{recorded[0].name} and {run.name} cannot be paired: in fold {fold}, one had "
                    f"{' and '.join(changes)}. {_CHOOSE}"
                )
        if (count := len(basis.training) if basis else logs.training_cases(own)) is not None:
            counted = counted or (run, count)
            if count != counted[1]:
                raise InputError(
                    f"{counted[0].name} and {run.name} have different splits, so they cannot be paired: fold "
                    f"{fold} had {counted[1]} training cases in one and {count} in the other. {_CHOOSE}"
                )
