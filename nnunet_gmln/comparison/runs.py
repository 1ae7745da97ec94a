"""What a run in a results folder was: its network, its recipe and its seed."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunet_gmln.crossval.contenders import contenders
from nnunet_gmln.plans_templates.recipe import PLANS_KEY, Recipe
from nnunet_gmln.results.basis import setup_of
from nnunet_gmln.results.fold import Fold
from nnunet_gmln.results.folder import RunFolder

_EPOCHS = re.compile(r"_\d+epochs?$")
_BUDGET_AND_SEED = ("epochs", "steps_per_epoch", "validation_steps", "seed")


@dataclass(frozen=True, eq=False)
class Run:
    folder: RunFolder
    folds: Mapping[int, Sequence[str]]  # the cases of each finished fold
    name: str = ""

    @cached_property
    def cases(self) -> dict[str, int]:
        """Each with its fold."""
        return {case: fold for fold, cases in self.folds.items() for case in cases}

    @property
    def finished(self) -> list[Fold]:
        return [self.folder.fold(fold) for fold in self.folds]

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return self.finished[0].recipe()

    @property
    def seed(self) -> int | None:
        return (self.recipe.get("settings") or self._planned_settings).get("seed")

    @property
    def label(self) -> str:
        """Among the runs of its method."""
        return "no fixed seed" if self.seed is None else f"seed {self.seed}"

    @property
    def settings(self) -> dict[str, Any]:
        """Of its training. Empty if they were not recorded, and are not stock's."""
        return self.recipe.get("settings") or (Recipe().model_dump() if self.contender == "stock" else {})

    @property
    def learning_rate(self) -> float | None:
        return self.settings.get("learning_rate")

    @property
    def way_of_training(self) -> object:
        """Equal for runs of one recipe, but for the learning rate, which belongs to the network. None if unknown."""
        if self.contender == "stock":
            return "stock"
        if not self.settings:
            return None
        free = (*_BUDGET_AND_SEED, "learning_rate")
        own = {
            key: value for key, value in (Recipe().model_dump() | self.settings).items() if key not in free
        }
        overrides = self.recipe.get("overrides")
        return (
            own,
            overrides and (overrides, _EPOCHS.sub("", self.folder.trainer)),
            self.recipe.get("pretrained"),
        )

    @property
    def architecture(self) -> object:
        """Equal for runs of one network. A trainer that brings its own passes over nnU-Net's in the plans."""
        is_planned = self._planned_network.rpartition(".")[2] == self.network
        planned = self.folder.configuration.get("architecture", {}).get("arch_kwargs", {})
        return self.network, planned if is_planned else {}

    @cached_property
    def conditions(self) -> str:
        """Equal for runs that differ only in their seed."""
        setup = setup_of(self.folder.plans, self.folder.configuration_name, self.folder.dataset_json)
        planned = {key: value for key, value in self._planned_settings.items() if key not in _BUDGET_AND_SEED}
        training = (
            self.contender,
            self.way_of_training or planned,
            self.learning_rate,
            self.finished[0].budget(),
        )
        return json.dumps([setup | {"architecture": self.architecture}, training], sort_keys=True)

    @property
    def _planned_settings(self) -> dict[str, Any]:
        return self.folder.plans.get(PLANS_KEY, {}).get("training", {})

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
        settings = (f"{key}={value}" for key, value in self._planned_settings.items())
        return ", ".join([self.folder.path.name, *settings])

    def file(self, case: str, ending: str | None = None) -> Path:
        return self.folder.fold(self.cases[case]).validation / (
            case + (ending or self.folder.dataset_json["file_ending"])
        )
