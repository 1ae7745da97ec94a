"""Stock training with a checked recipe, and results that no kill or second start can destroy."""

from collections.abc import Callable
from functools import partial
from math import isfinite
from pathlib import Path
from statistics import median
from time import monotonic
from typing import Any, ClassVar

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_gmln.brats.splits import stored_splits
from nnunet_gmln.durations import duration
from nnunet_gmln.errors import InputError, report_input_errors_plainly
from nnunet_gmln.files import atomic
from nnunet_gmln.plans_templates.networks import FROM_PLANS
from nnunet_gmln.plans_templates.recipe import DEFAULTS_VERSION, PLANS_KEY, Recipe, training_settings
from nnunet_gmln.plans_templates.stock_patches import read_json_as_editors_save_it
from nnunet_gmln.results import pretrained, safeguards
from nnunet_gmln.results.basis import Basis, labels_of, setup_of
from nnunet_gmln.results.checkpoints import allowing_numpy_numbers
from nnunet_gmln.results.fold import LATEST_CHECKPOINT, Fold
from nnunet_gmln.results.folder import RunFolder
from nnunet_gmln.results.loading import load_model
from nnunet_gmln.results.training_data import TrainingData
from nnunet_gmln.runtime.hardware import device_name, peak_memory
from nnunet_gmln.trainers import pretrained_option
from nnunet_gmln.trainers.progress import Progress
from nnunet_gmln.trainers.subclassing import TrainerType, overrides

_DEFAULT_DEVICE = torch.device("cuda")
_RECENT_EPOCHS = 10
# nnU-Net's own attributes stay in charge, so that subclasses can set them as usual.
_ATTRIBUTES = {
    "epochs": "num_epochs",
    "steps_per_epoch": "num_iterations_per_epoch",
    "validation_steps": "num_val_iterations_per_epoch",
    "learning_rate": "initial_lr",
    "weight_decay": "weight_decay",
}
_OF_THE_OPTIMISER = ("learning_rate", "weight_decay")


class SafeTrainer(nnUNetTrainer, metaclass=TrainerType):
    """A setting comes from the plans or the trainer's name, else from a subclass, else from `default_recipe`."""

    network_name: ClassVar[str] = FROM_PLANS
    recipe_name: ClassVar[str] = "stock nnU-Net's"
    default_recipe: ClassVar[Recipe] = Recipe()
    epochs_in_name: ClassVar[int | None] = None
    usable_settings: ClassVar[frozenset[str]] = frozenset(
        {"epochs", "steps_per_epoch", "validation_steps", "seed"}
    )
    seconds_between_saves: float = 120
    _defaults_version = DEFAULTS_VERSION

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
        self._pretrained: dict[str, Any] | None = None
        self._resumed = self._keeps_its_rates = False
        self._last_save = monotonic()
        self._progress = Progress()

    def after_construction(self) -> None:
        """Runs when every subclass's `__init__` has."""
        for key in self._given.keys() & _ATTRIBUTES.keys():
            if (own := getattr(self, _ATTRIBUTES[key])) != self._given[key]:
                self.print_to_log_file(
                    f"The plans set {key}={self._given[key]}, in place of the trainer's {own}."
                )
                setattr(self, _ATTRIBUTES[key], self._given[key])
        # Some variants replace `load_checkpoint` without calling the one behind them.
        self.load_checkpoint: Callable[[Any], None] = partial(self._resume, self.load_checkpoint)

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

    @property
    def _fold(self) -> Fold:
        return Fold(Path(self.output_folder))

    @property
    def _bare_network(self) -> Any:
        """Without the wrappers that stock adds for ranks and for compiling."""
        network = getattr(self.network, "module", self.network)
        return getattr(network, "_orig_mod", network)

    @property
    def _preprocessing(self) -> str:
        dataset, plans = self.plans_manager.dataset_name[7:10], self.plans_manager.plans_name
        return f"nnUNetv2_preprocess -d {dataset} -c {self.configuration_name} -plans_name {plans}"

    @property
    def _data(self) -> TrainingData:
        return TrainingData.named(self.plans_manager.dataset_name)

    def _current_basis(self) -> Basis:
        setup = setup_of(self.plans_manager.plans, self.configuration_name, self.dataset_json)
        return self._data.basis(setup, dict(zip(("train", "val"), self.do_split(), strict=True)))

    def initialize(self) -> None:
        if not Path(self.preprocessed_dataset_folder).is_dir():
            raise InputError(f"{self.preprocessed_dataset_folder} does not exist. Run {self._preprocessing}")
        stored_splits(Path(self.preprocessed_dataset_folder_base))  # refuses a file of another form
        self._count_steps_per_epoch()
        if (seed := self._follow_attributes().seed) is not None:
            torch.manual_seed(seed)
            self._progress = Progress(seed)
        self.build_parts()
        pretrained_option.take_over(self.network, self._start_from)

    def build_parts(self) -> None:
        super().initialize()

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

    def _start_from(self, path: Path, fingerprint: str | None = None) -> None:
        model = load_model(path)
        if fingerprint not in (None, model.fingerprint):
            raise InputError(f"{path} has changed since {self.plans_manager.plans_name} was made from it.")
        origin = pretrained.start_from(self._bare_network, model, path, self.fold, self.dataset_json)
        self._pretrained = origin
        self.print_to_log_file(
            f"Starting from fold {origin['fold']} of {path}. The heads are {origin['heads']}."
        )

    def on_train_start(self) -> None:
        if not self.was_initialized:
            self.initialize()
        origin = self.plans_manager.plans.get(PLANS_KEY, {}).get("pretrained")
        if origin and not (self._resumed or self._pretrained):
            self._start_from(Path(origin["path"]), origin["fingerprint"])
        self.settle_recipe()
        settings = self.settings_as_run()
        name = f"that of {type(self).__name__}" if self._overrides else self.recipe_name
        if settings["optimizer"] != self.default_recipe.optimizer and not self._overrides:
            name = f"that of {self.plans_manager.plans_name}"
        if self.local_rank == 0:
            self._claim_fold()
            parts = {
                part: type(getattr(self, part)).__name__ for part in ("loss", "optimizer", "lr_scheduler")
            }
            parts["network"] = type(self._bare_network).__name__
            facts: dict[str, Any] = {
                "parts": parts,
                "overrides": self._overrides,
                "pretrained": self._pretrained,
                "defaults": self._defaults_version,
            }
            facts |= {"keeps_its_rates": True} if self._keeps_its_rates else {}
            self._fold.write_recipe({"name": name, "settings": settings, **facts})
        self._trained = self.current_epoch < self.num_epochs
        self.print_to_log_file(
            f"Recipe: {name}. {' '.join(f'{key}={value}' for key, value in settings.items())}"
        )
        shared = self.output_folder_base  # into which stock writes the plans and dataset.json in place
        with safeguards.staged_shared_files(RunFolder(Path(shared))) as staging:
            self.output_folder_base: str = staging
            super().on_train_start()
            self.output_folder_base = shared

    def _claim_fold(self) -> None:
        self._fold_lock = self._fold.lock()
        safeguards.remove_cut_writes(self._fold)
        basis = self._current_basis()
        if not self._resumed:
            self._data.check_preprocessed(Path(self.preprocessed_dataset_folder), self._preprocessing)
            safeguards.check_setup_unchanged(self._fold, basis.setup, resuming=False)
            if earlier := safeguards.move_earlier_results(self._fold, log=Path(self.log_file)):
                self.print_to_log_file(f"Earlier results of this fold were moved to {earlier}.")
            for finding in safeguards.outdated_neighbours(self._fold, self._data):
                self.print_to_log_file(f"Warning: {finding}. Train it anew for a valid cross-validation.")
        self._fold.write_basis(basis)

    def _resume(self, load: Callable[[Any], None], filename_or_checkpoint: Any) -> None:
        """Loading a checkpoint of this fold makes this run its continuation."""
        saved = self._fold.recipe()
        self._keeps_its_rates = saved.get("format") == 1 or saved.get("keeps_its_rates", False)
        if self._keeps_its_rates:  # under format 1, an optimiser did not bring its own
            for key in set(_OF_THE_OPTIMISER) - self._given.keys():
                setattr(self, _ATTRIBUTES[key], saved["settings"][key])
        if not self.was_initialized:
            self.initialize()
        safeguards.check_resumable(self._fold, self._current_basis())
        self._pretrained = saved.get("pretrained")
        self.settle_recipe()
        now = self._follow_attributes().model_dump() if saved.get("format") == 1 else self.settings_as_run()
        safeguards.check_recipe_unchanged(self._fold, now)
        self._resumed = True
        if isinstance(wanted := filename_or_checkpoint, str):
            filename_or_checkpoint = str(safeguards.checkpoint_to_resume(Path(wanted)))
            if Path(filename_or_checkpoint) != Path(wanted):
                self.print_to_log_file(f"{wanted} is damaged. Continuing from {filename_or_checkpoint}.")
        with allowing_numpy_numbers():
            load(filename_or_checkpoint)
        self.after_loading(filename_or_checkpoint)

    def after_loading(self, filename_or_checkpoint: Any) -> None:
        """For what a trainer has added to stock's checkpoint."""

    def save_checkpoint(self, filename: str) -> None:
        if filename.endswith(LATEST_CHECKPOINT):
            self._last_save = monotonic()
        if self.local_rank == 0 and not self.disable_checkpointing:
            self.write_checkpoint(Path(filename))

    def write_checkpoint(self, path: Path) -> None:
        with atomic(path) as draft:
            super().save_checkpoint(str(draft))

    def save_is_due(self) -> bool:
        return monotonic() - self._last_save >= self.seconds_between_saves

    def _count_steps(self, outputs: list[dict[str, Any]], *, ends_the_epoch: bool = True) -> None:
        losses = [float(np.mean(output["loss"])) for output in outputs]
        skips = [
            bool(output.get("skipped")) or not isfinite(loss)
            for output, loss in zip(outputs, losses, strict=True)
        ]
        self._progress.record(losses, skips)
        if any(skips):
            total = self._progress.skipped_steps
            self.print_to_log_file(f"{sum(skips)} steps were not finite ({total} in this run).")
        self._progress.check_learning(
            finished=ends_the_epoch and self.current_epoch == self.num_epochs - 1,
            scales_its_loss=self.grad_scaler is not None,
        )

    def on_train_epoch_end(self, train_outputs: list[dict[str, Any]]) -> None:
        self._count_steps(train_outputs)
        self._progress.epoch_losses = []
        super().on_train_epoch_end(train_outputs)

    def on_epoch_end(self) -> None:
        self.save_every = 1 if self.save_is_due() or self.current_epoch == 0 else self.num_epochs
        super().on_epoch_end()
        self.report_time_left()

    def report_time_left(self) -> None:
        starts, ends = (self.logger.get_value(f"epoch_{end}_timestamps", None) for end in ("start", "end"))
        pace = median([end - start for start, end in zip(starts, ends, strict=False)][-_RECENT_EPOCHS:])
        if left := self.num_epochs - self.current_epoch:
            self.print_to_log_file(f"About {duration(left * pace)} of training left.")

    def on_train_end(self) -> None:
        super().on_train_end()
        if self.local_rank == 0:
            if self._trained:
                self._fold.write_cost(self.peak_memory(), device_name(self.device))
            self._fold_lock.release()

    def peak_memory(self) -> int:
        return peak_memory(self.device)
