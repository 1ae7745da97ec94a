"""Stock training with results that no kill or second start can destroy."""

from collections.abc import Callable
from functools import cached_property, partial
from math import isfinite
from pathlib import Path
from statistics import median
from time import monotonic
from typing import Any

import numpy as np
import torch

from nnunet_gmln.brats.splits import stored_splits
from nnunet_gmln.durations import duration
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import atomic
from nnunet_gmln.plans_templates.recipe import DEFAULTS_VERSION, PLANS_KEY
from nnunet_gmln.results import pretrained, safeguards
from nnunet_gmln.results.basis import Basis, setup_of
from nnunet_gmln.results.checkpoints import allowing_numpy_numbers
from nnunet_gmln.results.fold import LATEST_CHECKPOINT, Fold
from nnunet_gmln.results.folder import RunFolder
from nnunet_gmln.results.loading import load_model
from nnunet_gmln.results.training_data import TrainingData
from nnunet_gmln.runtime.hardware import device_name, peak_memory
from nnunet_gmln.trainers import pretrained_option
from nnunet_gmln.trainers.configured import ConfiguredTrainer
from nnunet_gmln.trainers.progress import Progress

_RECENT_EPOCHS = 10


class SafeTrainer(ConfiguredTrainer):
    seconds_between_saves: float = 120
    _defaults_version = DEFAULTS_VERSION
    _pretrained: dict[str, Any] | None = None
    _resumed = _keeps_its_rates = False

    def after_construction(self) -> None:
        super().after_construction()
        self._last_save = monotonic()
        # Some variants replace `load_checkpoint` without calling the one behind them.
        self.load_checkpoint: Callable[[Any], None] = partial(self._resume, self.load_checkpoint)

    @cached_property
    def _progress(self) -> Progress:
        return Progress()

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
            self._keep_rate_and_decay(saved["settings"])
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
