"""Stock training with a checked recipe, and results that no kill or second start can destroy."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from types import TracebackType
from typing import Any, ClassVar

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import STAGING_PREFIX, atomic, write_json
from nnunet_gmln.plans_templates.recipe import Recipe, training_settings
from nnunet_gmln.runtime.hardware import device_name, peak_memory
from nnunet_gmln.trainers import fold_folder

_DEFAULT_DEVICE = torch.device("cuda")


class SafeTrainer(nnUNetTrainer):
    recipe_name: ClassVar[str] = "stock nnU-Net's"
    default_recipe: ClassVar[Recipe] = Recipe()
    epochs_in_name: ClassVar[int | None] = None
    usable_settings: ClassVar[frozenset[str]] = frozenset(
        {"epochs", "steps_per_epoch", "validation_steps", "seed"}
    )
    seconds_between_saves: float = 120

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int | str,
        dataset_json: dict[str, Any],
        device: torch.device = _DEFAULT_DEVICE,
    ) -> None:
        _report_input_errors_plainly()
        self.check_usable(plans, configuration, device)
        self.recipe = self.recipe_for(plans)
        plans.setdefault("continue_training", False)
        super().__init__(plans, configuration, fold, dataset_json, device)
        # nnU-Net's own attributes stay in charge, so that subclasses can set them as usual.
        self.num_epochs = self.recipe.epochs
        self.initial_lr = self.recipe.learning_rate
        self.weight_decay = self.recipe.weight_decay
        self.num_iterations_per_epoch: Any = self.recipe.steps_per_epoch
        self.num_val_iterations_per_epoch: Any = self.recipe.validation_steps
        self._resumed = False
        self._last_save = monotonic()

    @classmethod
    def check_usable(cls, plans: dict[str, Any], configuration: str, device: torch.device) -> None:
        if configuration not in plans["configurations"]:
            known = ", ".join(plans["configurations"])
            raise InputError(f"{plans['plans_name']} has no configuration {configuration}, only: {known}.")
        if device.type == "cuda" and not torch.cuda.is_available():
            raise InputError("PyTorch finds no GPU. Add `-device cpu` to train on the CPU.")

    @classmethod
    def recipe_for(cls, plans: dict[str, Any]) -> Recipe:
        """The trainer's defaults, changed by the plans' settings and by the epochs in the trainer's name."""
        settings = training_settings(plans)
        for key in settings.keys() - cls.usable_settings:
            raise InputError(
                f"{plans['plans_name']} sets {key}, which {cls.__name__} leaves as nnU-Net has it."
            )
        if cls.epochs_in_name and settings.setdefault("epochs", cls.epochs_in_name) != cls.epochs_in_name:
            raise InputError(
                f"{plans['plans_name']} sets epochs={settings['epochs']}, unlike {cls.__name__}."
            )
        return cls.default_recipe.updated(settings)

    def initialize(self) -> None:
        if not Path(self.preprocessed_dataset_folder).is_dir():
            raise InputError(
                f"{self.preprocessed_dataset_folder} does not exist. Run nnUNetv2_plan_and_preprocess."
            )
        self._count_steps_per_epoch()
        self.recipe = self.recipe.updated(
            {
                "epochs": self.num_epochs,
                "steps_per_epoch": self.num_iterations_per_epoch,
                "validation_steps": self.num_val_iterations_per_epoch,
                "learning_rate": self.initial_lr,
                "weight_decay": self.weight_decay,
            }
        )
        if self.recipe.seed is not None:
            torch.manual_seed(self.recipe.seed)
        super().initialize()

    def _count_steps_per_epoch(self) -> None:
        if "dataset" in (self.num_iterations_per_epoch, self.num_val_iterations_per_epoch):
            training, validation = (
                -(-len(cases) // self.configuration_manager.batch_size) for cases in self.do_split()
            )
            if self.num_iterations_per_epoch == "dataset":
                self.num_iterations_per_epoch = training
            if self.num_val_iterations_per_epoch == "dataset":
                self.num_val_iterations_per_epoch = validation

    def on_train_start(self) -> None:
        if not self.was_initialized:
            self.initialize()
        if self.local_rank == 0:
            self._claim_fold()
        self._trained = self.current_epoch < self.num_epochs
        self.print_to_log_file(f"Recipe: {self.recipe_name}. {self.recipe}")
        # Stock rewrites the plans and dataset.json in place, though finished folds depend on them.
        shared = self.output_folder_base
        with TemporaryDirectory(prefix=STAGING_PREFIX, dir=shared) as staging:
            self.output_folder_base: str = staging
            super().on_train_start()
            self.output_folder_base = shared
            for file in Path(staging).iterdir():
                file.replace(Path(shared, file.name))

    def _claim_fold(self) -> None:
        fold = Path(self.output_folder)
        self._fold_lock = fold_folder.lock_fold(fold)
        fold_folder.remove_cut_writes(fold)
        if not self._resumed:
            fold_folder.check_plans_unchanged(
                fold, self.plans_manager.plans, self.configuration_name, resuming=False
            )
            if earlier := fold_folder.move_earlier_results(fold, keep=Path(self.log_file)):
                self.print_to_log_file(f"Earlier results of this fold were moved to {earlier}.")
        fold_folder.write_recipe(fold, self.recipe_name, self.recipe)

    def check_continuable(self) -> None:
        """Called before a checkpoint of this fold is loaded, which makes this run its continuation."""
        fold = Path(self.output_folder)
        fold_folder.check_plans_unchanged(
            fold, self.plans_manager.plans, self.configuration_name, resuming=True
        )
        fold_folder.check_recipe_unchanged(fold, self.recipe)
        self._resumed = True

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        if not self.was_initialized:
            self.initialize()
        self.check_continuable()
        super().load_checkpoint(filename_or_checkpoint)

    def save_checkpoint(self, filename: str) -> None:
        if filename.endswith("checkpoint_latest.pth"):
            self._last_save = monotonic()
        if self.local_rank == 0 and not self.disable_checkpointing:
            self.write_checkpoint(Path(filename))

    def write_checkpoint(self, path: Path) -> None:
        with atomic(path) as draft:
            super().save_checkpoint(str(draft))

    def save_is_due(self) -> bool:
        return monotonic() - self._last_save >= self.seconds_between_saves

    def on_epoch_end(self) -> None:
        self.save_every = 1 if self.save_is_due() or self.current_epoch == 0 else self.num_epochs
        super().on_epoch_end()

    def on_train_end(self) -> None:
        super().on_train_end()
        if self.local_rank == 0:
            if self._trained:
                cost = {"peak_memory_bytes": self.peak_memory(), "device": device_name(self.device)}
                write_json(Path(self.output_folder, "cost.json"), cost)
            self._fold_lock.release()

    def peak_memory(self) -> int:
        return peak_memory(self.device)


def _report_input_errors_plainly() -> None:
    """nnU-Net's commands catch nothing, and a refusal is not a crash."""
    previous = sys.excepthook
    if getattr(previous, "__module__", None) == __name__:
        return

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, InputError):
            print(f"Error: {error}", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = report
