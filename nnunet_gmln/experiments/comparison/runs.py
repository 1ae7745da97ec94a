"""Finds the runs in a dataset's results folder, and gives each a short name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunet_gmln.errors import InputError
from nnunet_gmln.experiments.crossval.contenders import STOCK_EPOCHS, contenders
from nnunet_gmln.experiments.crossval.fold_state import validated_files
from nnunet_gmln.experiments.crossval.preparation import configuration_of
from nnunet_gmln.files import read_json
from nnunet_gmln.plans_templates.recipe import PLANS_KEY

_EPOCHS = re.compile(r"_(\d+)epochs?$")


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    folds: Mapping[int, Sequence[str]]  # the cases of each finished fold
    name: str = ""

    @cached_property
    def plans(self) -> dict[str, Any]:
        return dict(read_json(self.folder / "plans.json"))

    @cached_property
    def dataset_json(self) -> dict[str, Any]:
        return dict(read_json(self.folder / "dataset.json"))

    @cached_property
    def configuration(self) -> dict[str, Any]:
        return configuration_of(self.plans, self.parts[2])

    @property
    def parts(self) -> list[str]:
        """Trainer, plans and configuration."""
        return self.folder.name.split("__")

    @cached_property
    def contender(self) -> str:
        """As crossval calls it, or else the trainer's name."""
        trainer = _EPOCHS.sub("", self.parts[0])
        trainer = "nnUNetTrainerStock" if trainer == "nnUNetTrainer" else trainer
        template = self.plans.get(PLANS_KEY, {}).get("template", "unet")
        known = [contender for contender in contenders().values() if contender.trainer == trainer]
        if template == "unet":
            return known[0].name if known else self.parts[0]
        return next((each.name for each in known if each.template == template), f"{trainer}-{template}")

    @property
    def network(self) -> str:
        """The class that the plans name. Our trainers replace a U-Net with their own."""
        name = self.configuration.get("architecture", {}).get("network_class_name", "PlainConvUNet")
        return str(name).rpartition(".")[2]

    @property
    def source(self) -> str:
        settings = self.plans.get(PLANS_KEY, {}).get("training", {})
        return ", ".join([self.folder.name, *(f"{key}={value}" for key, value in settings.items())])

    def fold(self, number: int) -> Path:
        return self.folder / f"fold_{number}"

    def file(self, fold: int, case: str, ending: str | None = None) -> Path:
        return self.fold(fold) / "validation" / (case + (ending or self.dataset_json["file_ending"]))


def find_runs(
    results: Path, wanted: Sequence[str] | None, folds: Sequence[int] | None
) -> tuple[list[Run], list[str]]:
    """The runs that have a finished fold, stock first, and the folders of those that have none."""
    folders = [
        path for path in sorted(results.glob("[!.]*__*__*")) if path.is_dir() and path.name.count("__") == 2
    ]
    everything = [Run(folder, _finished_folds(folder, folds)) for folder in folders]
    runs = _named([run for run in everything if run.folds])
    if not runs:
        raise InputError(
            f"{results} has no finished fold{' of those' * bool(folds)}. Run `nnunet-gmln crossval` first."
        )
    if wanted:
        chosen = {run for pattern in wanted for run in matching(runs, pattern)}
        return _named([run for run in runs if run in chosen]), []
    return runs, [run.folder.name for run in everything if not run.folds]


def matching(runs: Sequence[Run], pattern: str) -> list[Run]:
    """By short name, by folder, or by a pattern of either."""
    exact = [run for run in runs if pattern in (run.name, run.folder.name)]
    found = exact or [
        run for run in runs if fnmatchcase(run.name, pattern) or fnmatchcase(run.folder.name, pattern)
    ]
    if not found:
        known = "".join(f"\n  {run.name}: {run.folder.name}" for run in runs)
        raise InputError(f"No run with a finished fold is called {pattern!r}. There are:{known}")
    return found


def the_run(runs: Sequence[Run], pattern: str) -> Run:
    first, *others = matching(runs, pattern)
    if others:
        raise InputError(f"{pattern!r} fits several runs: {', '.join(run.name for run in (first, *others))}.")
    return first


def _finished_folds(folder: Path, wanted: Sequence[int] | None) -> dict[int, list[str]]:
    """fold_all is left out, as it was trained on the cases that it validates."""
    numbers = sorted(int(path.name[5:]) for path in folder.iterdir() if re.fullmatch(r"fold_\d+", path.name))
    files = {
        n: found
        for n in numbers
        if (not wanted or n in wanted)
        and (found := validated_files(folder / f"fold_{n}"))
        # nnU-Net's zip export keeps the summary and drops the masks.
        and any((folder / f"fold_{n}" / "validation" / name).is_file() for name in found)
    }
    ending = read_json(folder / "dataset.json")["file_ending"] if files else ""
    return {number: sorted(name.removesuffix(ending) for name in names) for number, names in files.items()}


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
        named.append(replace(run, name="-".join(words) if len(peers) == 1 else run.folder.name))
    return sorted(named, key=lambda run: [*order, run.contender].index(run.contender))


def _details(run: Run) -> tuple[str, str, str]:
    trainer, plans, configuration = run.parts
    epochs = named[1] if (named := _EPOCHS.search(trainer)) else STOCK_EPOCHS
    return configuration, f"{epochs}epochs", re.sub(r".*_Plans-(?=[0-9a-f]{6}$)", "", plans)


def _unusual(run: Run) -> tuple[bool, bool, bool]:
    """Which details are named even where there is no other run to tell this one from."""
    return run.parts[2] != "3d_fullres", False, run.contender == "stock" and run.network != "PlainConvUNet"
