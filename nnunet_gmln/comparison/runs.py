"""Finds the runs in a dataset's results folder, and gives each a short name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunet_gmln.crossval.contenders import contenders
from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.recipe import PLANS_KEY
from nnunet_gmln.results.folder import RunFolder

_EPOCHS = re.compile(r"_\d+epochs?$")


@dataclass(frozen=True, eq=False)
class Run:
    folder: RunFolder
    folds: Mapping[int, Sequence[str]]  # the cases of each finished fold
    name: str = ""

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return self.folder.fold(min(self.folds)).recipe()

    @cached_property
    def contender(self) -> str:
        """As crossval calls it, or else by what was trained."""
        if named := self.folder.contender():
            return named
        trainer = _EPOCHS.sub("", self.folder.trainer)
        trainer = "nnUNetTrainerStock" if trainer == "nnUNetTrainer" else trainer
        known = [contender for contender in contenders().values() if contender.trainer == trainer]
        if not known:
            return trainer
        template = self.folder.plans.get(PLANS_KEY, {}).get("template", "unet")
        own = (each.name for each in known if each.template == template or template == "unet")
        name = next(own, f"{known[0].name}-{template}")
        if known[0].template == "unet" and template == "unet" and not self._is_nnunets_network:
            name += f"-{self.network}"
        return name + "-finetuned" * bool(self.recipe.get("pretrained"))

    @property
    def network(self) -> str:
        """The class that was trained."""
        return str(self.recipe.get("parts", {}).get("network") or self._planned_network.rpartition(".")[2])

    @property
    def _planned_network(self) -> str:
        return self.folder.configuration.get("architecture", {}).get("network_class_name", "PlainConvUNet")

    @property
    def _is_nnunets_network(self) -> bool:
        return self._planned_network.startswith(("dynamic_network_architectures.", "PlainConvUNet"))

    @property
    def source(self) -> str:
        settings = self.folder.plans.get(PLANS_KEY, {}).get("training", {})
        return ", ".join([self.folder.path.name, *(f"{key}={value}" for key, value in settings.items())])

    def file(self, fold: int, case: str, ending: str | None = None) -> Path:
        return self.folder.fold(fold).validation / (
            case + (ending or self.folder.dataset_json["file_ending"])
        )


def find_runs(
    results: Path, wanted: Sequence[str] | None, folds: Sequence[int] | None
) -> tuple[list[Run], list[str]]:
    """The runs that have a finished fold, stock first, and the folders of those that have none."""
    everything = [Run(folder, _finished_folds(folder, folds)) for folder in RunFolder.all_in(results)]
    runs = _named([run for run in everything if run.folds])
    if not runs:
        raise InputError(
            f"{results} has no finished fold{' of those' * bool(folds)}. Run `nnunet-gmln crossval` first."
        )
    if wanted:
        chosen = {run for pattern in wanted for run in matching(runs, pattern)}
        return _named([run for run in runs if run in chosen]), []
    return runs, [run.folder.path.name for run in everything if not run.folds]


def matching(runs: Sequence[Run], pattern: str) -> list[Run]:
    """By short name, by folder, or by a pattern of either."""
    exact = [run for run in runs if pattern in (run.name, run.folder.path.name)]
    found = exact or [
        run for run in runs if fnmatchcase(run.name, pattern) or fnmatchcase(run.folder.path.name, pattern)
    ]
    if not found:
        known = "".join(f"\n  {run.name}: {run.folder.path.name}" for run in runs)
        raise InputError(f"No run with a finished fold is called {pattern!r}. There are:{known}")
    return found


def the_run(runs: Sequence[Run], pattern: str) -> Run:
    first, *others = matching(runs, pattern)
    if others:
        raise InputError(f"{pattern!r} fits several runs: {', '.join(run.name for run in (first, *others))}.")
    return first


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
    epochs = run.folder.fold(min(run.folds)).budget()[0] or "unknown"
    plans = re.sub(r".*_Plans-(?=[0-9a-f]{6}$)", "", run.folder.plans_name)
    return run.folder.configuration_name, f"{epochs}epochs", plans


def _unusual(run: Run) -> tuple[bool, bool, bool]:
    """Which details are named even where there is no other run to tell this one from."""
    return (
        run.folder.configuration_name != "3d_fullres",
        False,
        run.contender == "stock" and run.network != "PlainConvUNet",
    )
