"""Who can take part, and the trainer and plans that give each the same budget."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.catalogue import templates
from nnunet_gmln.plans_templates.recipe import Recipe, checked_settings

DEFAULT_CONTENDERS = ("stock", "control_muon", "gmln", "hmnet")  # the control tells recipe from network
STOCK_EPOCHS = Recipe().epochs
EPOCHS_THAT_STOCK_OFFERS = (5, 10, 20, 50, 100, 250, 500, 750, STOCK_EPOCHS, 2000, 4000, 8000)
SETTINGS_OF_STOCK = ("steps_per_epoch", "validation_steps", "seed")


@dataclass(frozen=True)
class Contender:
    name: str
    trainer: str
    template: str = "unet"
    training_settings: Collection[str] = tuple(Recipe.model_fields)
    is_own: bool = False  # named by the user; its budget is then in its plans, whatever the trainer sets
    plans: str | None = None  # to start from, in place of the shared ones
    pretrained: Path | None = None

    @property
    def has_paper_recipe(self) -> bool:
        return self.trainer.endswith("_paper")

    def takes(self, setting: str) -> bool:
        if setting in Recipe.model_fields:
            return setting in self.training_settings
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
        Contender("stock", "nnUNetTrainerStock", training_settings=SETTINGS_OF_STOCK),
        Contender("control", "nnUNetTrainerFastUNet"),
        Contender("control_muon", "nnUNetTrainerFastUNet_Muon"),
        *(Contender(t.name, f"nnUNetTrainer{t.network}", t.name) for t in templates().values() if t.network),
        Contender("gmln_paper", "nnUNetTrainerGMLN_paper", "gmln"),
        Contender("hmnet_paper", "nnUNetTrainerHMNet_paper", "hmnet"),
    ]
    return {contender.name: contender for contender in known}


def choose_contenders(
    names: Sequence[str] | None, ablation: str | None = None, pretrained: Path | None = None
) -> list[Contender]:
    """The named ones, then the rows of a paper's ablation tables, then the model to fine-tune."""
    names = list(names or (("stock",) if ablation or pretrained else DEFAULT_CONTENDERS))
    if ablation:
        rows = [
            template.name
            for template in templates().values()
            if (template.network or "").lower() == ablation.lower() and template.is_published
        ]
        if not rows:
            raise InputError(f"--ablation takes gmln or hmnet, not {ablation!r}.")
        names += rows
    chosen = list(
        dict.fromkeys([*map(_contender, names), *([_fine_tuned(pretrained)] if pretrained else [])])
    )
    for name, count in Counter(contender.name for contender in chosen).items():
        if count > 1:
            raise InputError(f"Two contenders are called {name}.")
    return chosen


def _contender(text: str) -> Contender:
    known = contenders()
    if "=" not in text:
        if text.lower() not in known:
            raise InputError(
                f"There is no contender {text!r}. Give NAME=TRAINER, or choose from: {', '.join(known)}."
            )
        return known[text.lower()]
    match = re.fullmatch(r"(\w[\w.-]*)=(\w+)(?::(\w[\w.-]*))?", text)
    if match is None:
        raise InputError(
            f"{text!r} is not NAME=TRAINER or NAME=TRAINER:PLANS. Use letters, digits, '_', '.' and '-'."
        )
    if match[1].lower() in known:
        raise InputError(f"{match[1]} is one of our contenders. Give {match[2]} another name.")
    return _own(match[1], match[2], match[3] and match[3].removesuffix(".json"))


def _own(name: str, trainer_name: str, plans: str | None, pretrained: Path | None = None) -> Contender:
    from nnunet_gmln.trainers import BUDGETED_PREFIX
    from nnunet_gmln.trainers.named import any_trainer
    from nnunet_gmln.trainers.subclassing import overrides

    trainer: Any = any_trainer(trainer_name)
    if "run_training" in overrides(trainer):
        raise InputError(
            f"{trainer_name} has its own run_training, so it cannot be held to the shared budget."
        )
    if getattr(trainer, "epochs_in_name", None):
        raise InputError(f"{trainer_name} fixes its epochs. Leave them out of the name, and give --epochs.")
    if not hasattr(trainer, "usable_settings"):
        is_plain = trainer_name == "nnUNetTrainer"
        trainer = any_trainer(
            trainer_name := "nnUNetTrainerStock" if is_plain else BUDGETED_PREFIX + trainer_name
        )
    template = (trainer.network_without_trainer() or "").lower()
    template = template if template in templates() and not (plans or pretrained) else "unet"
    return Contender(name, trainer_name, template, trainer.usable_settings, True, plans, pretrained)


def _fine_tuned(model: Path) -> Contender:
    from nnunet_gmln.results.loading import load_model
    from nnunet_gmln.results.pretrained import trainer_for

    return _own("finetuned", trainer_for(load_model(model)), None, model.resolve())


def enter(chosen: Sequence[Contender], conditions: Conditions) -> list[Entry]:
    """A setting goes to each contender that has it. Stock keeps its recipe and takes only the budget."""
    training = checked_settings({k: v for k, v in conditions.settings.items() if k in Recipe.model_fields})
    for key in conditions.settings:
        if not any(contender.takes(key) for contender in chosen):
            raise InputError(
                f"None of {', '.join(contender.name for contender in chosen)} has the setting {key!r}. "
                f"The training settings are {', '.join(Recipe.model_fields)}."
            )
    entries = [_entry(contender, conditions, {**conditions.settings, **training}) for contender in chosen]
    folders: dict[tuple[str, str], str] = {}
    for entry in entries:
        if (
            other := folders.setdefault((entry.trainer, entry.plans), entry.contender.name)
        ) != entry.contender.name:
            raise InputError(f"{other} and {entry.contender.name} are the same run.")
    return entries


def _entry(contender: Contender, conditions: Conditions, given: Mapping[str, Any]) -> Entry:
    settings = {key: value for key, value in given.items() if contender.takes(key)}
    if contender.has_paper_recipe or contender.is_own:  # whose epoch may be of another length
        settings = Recipe().model_dump(include={"steps_per_epoch", "validation_steps"}) | settings

    trainer = contender.trainer
    if contender.name == "stock" and not settings and conditions.epochs in EPOCHS_THAT_STOCK_OFFERS:
        trainer = "nnUNetTrainer"
    if contender.is_own:
        settings["epochs"] = conditions.epochs
    elif conditions.epochs != STOCK_EPOCHS or contender.has_paper_recipe:
        trainer += f"_{conditions.epochs}epochs"

    changes: list[Any] = [settings, conditions.patch_size, conditions.batch_size]
    if not (any(changes) or conditions.source_has_settings or templates()[contender.template].settings):
        return Entry(contender, trainer, conditions.source_plans, {})
    # Other conditions get other plans, and so another results folder.
    changes += [str(contender.pretrained)] if contender.pretrained else []
    digest = hashlib.sha256(
        json.dumps([contender.plans or conditions.source_plans, *changes], sort_keys=True).encode()
    )
    return Entry(contender, trainer, f"{contender.template}_Plans-{digest.hexdigest()[:6]}", settings)
