"""Who can take part, and the trainer and plans that give each the same budget."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.catalogue import templates
from nnunet_gmln.plans_templates.recipe import Recipe, checked_settings

DEFAULT_CONTENDERS = ("stock", "gmln", "hmnet")
STOCK_EPOCHS = Recipe().epochs
EPOCHS_THAT_STOCK_OFFERS = (5, 10, 20, 50, 100, 250, 500, 750, STOCK_EPOCHS, 2000, 4000, 8000)
SETTINGS_OF_STOCK = ("steps_per_epoch", "validation_steps", "seed")


@dataclass(frozen=True)
class Contender:
    name: str
    trainer: str
    template: str = "unet"

    @property
    def has_paper_recipe(self) -> bool:
        return self.trainer.endswith("_paper")

    def takes(self, setting: str) -> bool:
        if setting in Recipe.model_fields:
            return self.name != "stock" or setting in SETTINGS_OF_STOCK
        from nnunet_gmln.plans_templates.networks import setting_names

        network = templates()[self.template].network
        return network is not None and setting in setting_names(network)


@dataclass(frozen=True)
class Conditions:
    """What all contenders share."""

    source_plans: str = "nnUNetPlans"
    epochs: int = STOCK_EPOCHS
    settings: Mapping[str, Any] = field(default_factory=dict)
    patch_size: Sequence[int] | None = None
    batch_size: int | None = None
    source_has_settings: bool = False  # which `settings` include, and which not every trainer accepts


@dataclass(frozen=True)
class Entry:
    """A contender under given conditions, as nnU-Net's command line names it."""

    contender: Contender
    trainer: str
    plans: str
    settings: Mapping[str, Any]


def contenders() -> dict[str, Contender]:
    known = [
        Contender("stock", "nnUNetTrainerStock"),
        Contender("control", "nnUNetTrainerFastUNet"),
        Contender("control_muon", "nnUNetTrainerFastUNet_Muon"),
        *(Contender(t.name, f"nnUNetTrainer{t.network}", t.name) for t in templates().values() if t.network),
        Contender("gmln_paper", "nnUNetTrainerGMLN_paper", "gmln"),
        Contender("hmnet_paper", "nnUNetTrainerHMNet_paper", "hmnet"),
    ]
    return {contender.name: contender for contender in known}


def choose_contenders(names: Sequence[str] | None, ablation: str | None = None) -> list[Contender]:
    """The named ones, then the rows of a paper's ablation tables."""
    names = list(names or (("stock",) if ablation else DEFAULT_CONTENDERS))
    if ablation:
        rows = [
            template.name
            for template in templates().values()
            if (template.network or "").lower() == ablation.lower()
            and not template.settings.get("auxiliary_heads")
        ]
        if not rows:
            raise InputError(f"--ablation takes gmln or hmnet, not {ablation!r}.")
        names += rows
    known = contenders()
    for name in names:
        if name.lower() not in known:
            raise InputError(f"There is no contender {name!r}. Choose from: {', '.join(known)}.")
    return list(dict.fromkeys(known[name.lower()] for name in names))


def enter(chosen: Sequence[Contender], conditions: Conditions) -> list[Entry]:
    """A setting goes to each contender that has it. Stock keeps its recipe and takes only the budget."""
    training = checked_settings({k: v for k, v in conditions.settings.items() if k in Recipe.model_fields})
    for key in conditions.settings:
        if not any(contender.takes(key) for contender in chosen):
            raise InputError(
                f"None of {', '.join(contender.name for contender in chosen)} has the setting {key!r}. "
                f"The training settings are {', '.join(Recipe.model_fields)}."
            )
    return [_entry(contender, conditions, {**conditions.settings, **training}) for contender in chosen]


def _entry(contender: Contender, conditions: Conditions, given: Mapping[str, Any]) -> Entry:
    settings = {key: value for key, value in given.items() if contender.takes(key)}
    if contender.has_paper_recipe:  # whose epoch is otherwise one pass over the cases
        settings = Recipe().model_dump(include={"steps_per_epoch", "validation_steps"}) | settings

    trainer = contender.trainer
    if contender.name == "stock" and not settings and conditions.epochs in EPOCHS_THAT_STOCK_OFFERS:
        trainer = "nnUNetTrainer"
    if conditions.epochs != STOCK_EPOCHS or contender.has_paper_recipe:
        trainer += f"_{conditions.epochs}epochs"

    changes = [settings, conditions.patch_size, conditions.batch_size]
    if not (any(changes) or conditions.source_has_settings or templates()[contender.template].settings):
        return Entry(contender, trainer, conditions.source_plans, {})
    # Other conditions get other plans, and so another results folder.
    digest = hashlib.sha256(json.dumps([conditions.source_plans, *changes], sort_keys=True).encode())
    return Entry(contender, trainer, f"{contender.template}_Plans-{digest.hexdigest()[:6]}", settings)
