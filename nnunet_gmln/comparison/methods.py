"""Finds a dataset's runs, joins those that differ only in their seed into methods, and names them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from nnunet_gmln.comparison.runs import Run
from nnunet_gmln.crossval.contenders import contenders
from nnunet_gmln.errors import InputError
from nnunet_gmln.results.folder import RunFolder

_OPTIMISERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "muon": "Muon"}


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    runs: Sequence[Run]  # which differ only in their seed

    @property
    def first(self) -> Run:
        return self.runs[0]

    def described(self) -> dict[str, str | None]:
        """Its optimiser, seeds and versions, in words."""
        optimiser, versions = self.first.settings.get("optimizer"), dict[str, None]()
        for fold in (fold for run in self.runs for fold in run.finished):
            versions |= dict.fromkeys(map(" ".join, fold.recipe().get("versions", {}).items()))
        return {
            "optimiser": optimiser
            and f"{_OPTIMISERS.get(optimiser, optimiser)} at {self.first.learning_rate:g}",
            "seeds": ", ".join("not fixed" if run.seed is None else str(run.seed) for run in self.runs),
            "versions": ", ".join(versions) or None,
        }


def find_methods(
    results: Path, wanted: Sequence[str] | None, folds: Sequence[int] | None
) -> tuple[list[Method], list[str]]:
    """Those that have a finished fold, stock first, and the folders of the runs that have none."""
    everything = [Run(folder, _finished_folds(folder, folds)) for folder in RunFolder.all_in(results)]
    methods = _methods_of([run for run in everything if run.folds])
    if not methods:
        raise InputError(
            f"{results} has no finished fold{' of those' * bool(folds)}. Run `nnunet-gmln crossval` first."
        )
    if wanted:
        chosen = {run for pattern in wanted for run in _matching(methods, pattern)}
        return _methods_of([run for method in methods for run in method.runs if run in chosen]), []
    return methods, [run.folder.path.name for run in everything if not run.folds]


def the_method(methods: Sequence[Method], pattern: str) -> Method:
    runs = _matching(methods, pattern)
    first, *others = (method for method in methods if any(run in runs for run in method.runs))
    if others:
        raise InputError(
            f"{pattern!r} fits several runs: {', '.join(each.name for each in (first, *others))}."
        )
    return first


def _matching(methods: Sequence[Method], pattern: str) -> list[Run]:
    """By the method's name, the run's, its folder's, or a pattern of any."""
    names = {run: (method.name, run.name, run.folder.path.name) for method in methods for run in method.runs}
    exact = [run for run, own in names.items() if pattern in own]
    found = exact or [run for run, own in names.items() if any(fnmatchcase(name, pattern) for name in own)]
    if not found:
        known = "".join(f"\n  {method}: {folder}" for method, _, folder in names.values())
        raise InputError(f"No run with a finished fold is called {pattern!r}. There are:{known}")
    return found


def _methods_of(runs: Sequence[Run]) -> list[Method]:
    groups: list[list[Run]] = []
    for run in sorted(_named(runs), key=lambda run: -1 if run.seed is None else run.seed):
        alike = (
            group for group in groups if group[0].conditions == run.conditions and group[-1].seed != run.seed
        )
        if group := next(alike, None):
            group.append(run)
        else:
            groups.append([run])
    by_folder = {group[0].folder: group for group in groups}
    firsts = sorted((group[0] for group in groups), key=lambda run: run.folder.path)
    return [Method(run.name, by_folder[run.folder]) for run in _named(firsts)]


def _finished_folds(folder: RunFolder, wanted: Sequence[int] | None) -> dict[int, list[str]]:
    """fold_all is left out, as it was trained on the cases that it validates."""
    finished = {}
    for fold in folder.folds():
        files = fold.name.isdecimal() and (not wanted or int(fold.name) in wanted) and fold.validated_files()
        # nnU-Net's zip export keeps the summary and drops the masks.
        if files and any((fold.validation / name).is_file() for name in files):
            finished[int(fold.name)] = sorted(
                name.removesuffix(folder.dataset_json["file_ending"]) for name in files
            )
    return dict(sorted(finished.items()))


def _named(runs: Sequence[Run]) -> list[Run]:
    order = list(contenders())
    named = []
    for run in runs:
        peers = [peer for peer in runs if peer.contender == run.contender]
        words = [run.contender]
        for index, unusual in enumerate(_unusual(run)):
            own = _details(run)[index]
            if unusual or any(_details(peer)[index] != own for peer in peers):
                words.append(own)
                peers = [peer for peer in peers if _details(peer)[index] == own]
        named.append(replace(run, name="-".join(words) if len(peers) == 1 else run.folder.path.name))
    return sorted(named, key=lambda run: [*order, run.contender].index(run.contender))


def _details(run: Run) -> tuple[str, str, str]:
    epochs = run.finished[0].budget()[0] or "unknown"
    plans = re.sub(r".*_Plans-(?=[0-9a-f]{6}$)", "", run.folder.plans_name)
    return run.folder.configuration_name, f"{epochs}epochs", plans


def _unusual(run: Run) -> tuple[bool, bool, bool]:
    """Which details are named even where there is no other run to tell this one from."""
    return (
        run.folder.configuration_name != "3d_fullres",
        False,
        run.contender == "stock" and run.network != "PlainConvUNet",
    )
