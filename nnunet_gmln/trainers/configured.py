"""Stock training with a checked recipe, which follows the attributes that subclasses set."""

from typing import Any, ClassVar

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_gmln.errors import InputError, report_input_errors_plainly
from nnunet_gmln.plans_templates.networks import FROM_PLANS
from nnunet_gmln.plans_templates.recipe import Recipe, training_settings
from nnunet_gmln.plans_templates.stock_patches import read_json_as_editors_save_it
from nnunet_gmln.results.basis import labels_of
from nnunet_gmln.trainers.subclassing import TrainerType, overrides

_DEFAULT_DEVICE = torch.device("cuda")
# nnU-Net's own attributes stay in charge, so that subclasses can set them as usual.
_ATTRIBUTES = {
    "epochs": "num_epochs",
    "steps_per_epoch": "num_iterations_per_epoch",
    "validation_steps": "num_val_iterations_per_epoch",
    "learning_rate": "initial_lr",
    "weight_decay": "weight_decay",
}
_OF_THE_OPTIMISER = ("learning_rate", "weight_decay")


class ConfiguredTrainer(nnUNetTrainer, metaclass=TrainerType):
    """A setting comes from the plans or the trainer's name, else from a subclass, else from `default_recipe`."""

    network_name: ClassVar[str] = FROM_PLANS
    recipe_name: ClassVar[str] = "stock nnU-Net's"
    default_recipe: ClassVar[Recipe] = Recipe()
    epochs_in_name: ClassVar[int | None] = None
    usable_settings: ClassVar[frozenset[str]] = frozenset(
        {"epochs", "steps_per_epoch", "validation_steps", "seed"}
    )

    num_epochs: int
    num_iterations_per_epoch: Any
    num_val_iterations_per_epoch: Any

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int | str,
        dataset_json: dict[str, Any],
        device: torch.device = _DEFAULT_DEVICE,
    ) -> None:
        report_input_errors_plainly()
        read_json_as_editors_save_it()
        self.check_usable(plans, configuration, device)
        labels_of(dataset_json)  # refuses what nnU-Net would crash on
        self._given, self._planned = self._given_settings(plans), self.recipe_for(plans)
        self.recipe = self._planned
        plans.setdefault("continue_training", False)
        super().__init__(plans, configuration, fold, dataset_json, device)
        self._overrides = overrides(type(self))
        # An optimiser of a subclass finds stock's rate and decay, not Muon's.
        left = _OF_THE_OPTIMISER if "configure_optimizers" in self._overrides else ()
        self._left_as_stocks = {
            key: getattr(self, _ATTRIBUTES[key]) for key in left if key not in self._given
        }
        for key in _ATTRIBUTES.keys() - self._left_as_stocks.keys():
            setattr(self, _ATTRIBUTES[key], getattr(self.recipe, key))
        self._recipes_optimiser: tuple[Any, Any] = (None, None)

    def after_construction(self) -> None:
        """Runs when every subclass's `__init__` has."""
        for key in self._given.keys() & _ATTRIBUTES.keys():
            if (own := getattr(self, _ATTRIBUTES[key])) != self._given[key]:
                self.print_to_log_file(
                    f"The plans set {key}={self._given[key]}, in place of the trainer's {own}."
                )
                setattr(self, _ATTRIBUTES[key], self._given[key])

    @classmethod
    def check_usable(cls, plans: dict[str, Any], configuration: str, device: torch.device) -> None:
        if configuration not in plans["configurations"]:
            known = ", ".join(plans["configurations"])
            raise InputError(f"{plans['plans_name']} has no configuration {configuration}, only: {known}.")
        if device.type == "cuda" and not torch.cuda.is_available():
            raise InputError("PyTorch finds no GPU. Add `-device cpu` to train on the CPU.")

    @classmethod
    def network_without_trainer(cls) -> str | None:
        """What a model of this trainer names as its network; None if it takes the trainer's code to build it."""
        return None if "build_network_architecture" in overrides(cls) else cls.network_name

    @classmethod
    def recipe_for(cls, plans: dict[str, Any]) -> Recipe:
        """The trainer's defaults, changed by the plans' settings and by the epochs in the trainer's name."""
        settings, defaults = cls._given_settings(plans), cls.default_recipe
        return defaults.with_defaults_for(settings.get("optimizer", defaults.optimizer)).updated(settings)

    @classmethod
    def _given_settings(cls, plans: dict[str, Any]) -> dict[str, Any]:
        settings = training_settings(plans)
        for key in settings.keys() - cls.usable_settings:
            raise InputError(
                f"{plans['plans_name']} sets {key}, which {cls.__name__} leaves as nnU-Net has it."
            )
        if cls.epochs_in_name and settings.setdefault("epochs", cls.epochs_in_name) != cls.epochs_in_name:
            raise InputError(
                f"{plans['plans_name']} sets epochs={settings['epochs']}, unlike {cls.__name__}."
            )
        return settings

    def configure_optimizers(self) -> tuple[Any, Any]:
        # The subclass wants the recipe's optimiser after all.
        for key, stocks in self._left_as_stocks.items():
            if getattr(self, _ATTRIBUTES[key]) is stocks:
                setattr(self, _ATTRIBUTES[key], getattr(self._planned, key))
        self._follow_attributes()
        self._recipes_optimiser = self.optimiser_and_schedule()
        return self._recipes_optimiser

    def optimiser_and_schedule(self) -> tuple[Any, Any]:
        return super().configure_optimizers()

    def _follow_attributes(self) -> Recipe:
        self.recipe = self.recipe.updated({key: getattr(self, name) for key, name in _ATTRIBUTES.items()})
        return self.recipe

    def _keep_rate_and_decay(self, settings: dict[str, Any]) -> None:
        for key in set(_OF_THE_OPTIMISER) - self._given.keys():
            setattr(self, _ATTRIBUTES[key], settings[key])

    def _count_steps_per_epoch(self) -> None:
        if "dataset" in (self.num_iterations_per_epoch, self.num_val_iterations_per_epoch):
            training, validation = (
                -(-len(cases) // self.configuration_manager.batch_size) for cases in self.do_split()
            )
            if self.num_iterations_per_epoch == "dataset":
                self.num_iterations_per_epoch = training
            if self.num_val_iterations_per_epoch == "dataset":
                self.num_val_iterations_per_epoch = validation

    def settle_recipe(self) -> None:
        """For defaults that depend on the run, whose parts and origin are known by now."""

    def settings_as_run(self) -> dict[str, Any]:
        """The recipe, with "own" or the optimiser's class wherever a subclass has its own way."""
        settings = self._follow_attributes().model_dump()
        if self.optimizer is not self._recipes_optimiser[0]:
            defaults = self.optimizer.defaults
            settings["optimizer"] = type(self.optimizer).__name__
            settings |= {
                "learning_rate": float(defaults["lr"]),
                "weight_decay": defaults.get("weight_decay", 0),
            }
        if (
            self.lr_scheduler is not self._recipes_optimiser[1]
            or self.optimizer is not self._recipes_optimiser[0]
        ):
            settings |= {"schedule": "own", "warmup_fraction": None}
        if any("transforms" in name or name.startswith("configure_rotation") for name in self._overrides):
            settings["augmentation"] = "own"
        uses_muon = settings["optimizer"] == "muon"
        return {key: value for key, value in settings.items() if uses_muon or not key.startswith("muon_")}
