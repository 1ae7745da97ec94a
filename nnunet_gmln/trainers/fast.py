"""The training loop on our data pipeline and step."""

from contextlib import suppress
from dataclasses import asdict
from math import ceil, prod
from pathlib import Path
from time import monotonic, time
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist

from nnunet_gmln.durations import duration
from nnunet_gmln.errors import InputError
from nnunet_gmln.results.checkpoints import OUR_KEY, read_checkpoint, with_plain_numbers
from nnunet_gmln.results.fold import BEST_CHECKPOINT, FINAL_CHECKPOINT, LATEST_CHECKPOINT
from nnunet_gmln.runtime import inference
from nnunet_gmln.runtime.graphs import Replayed
from nnunet_gmln.trainers import checkpointing
from nnunet_gmln.trainers.background import BackgroundWriter
from nnunet_gmln.trainers.data.dropout import drop_channels
from nnunet_gmln.trainers.data.loader import DeviceLoader
from nnunet_gmln.trainers.data.pipeline import SeededLoader
from nnunet_gmln.trainers.optimisers import Schedule
from nnunet_gmln.trainers.parts import PartsTrainer
from nnunet_gmln.trainers.progress import Progress
from nnunet_gmln.trainers.progress_plot import plot_progress
from nnunet_gmln.trainers.step import Learner
from nnunet_gmln.trainers.stepper import Stepper, on_host

_STEPS_TO_SETTLE = Replayed.WARM_UP_CALLS + 2  # by then a step has taken the memory that it needs
_DROPOUT_STREAM = 2  # of random numbers, after those of the two loaders


class FastTrainer(PartsTrainer):
    """Results of steps stay on the device until the epoch ends or a checkpoint is due."""

    papers_batch: ClassVar[tuple[int, list[int]] | None] = None  # its size and its patch

    current_epoch: int
    _best_ema: float | None

    def build_parts(self) -> None:
        super().build_parts()
        self._stepper = Stepper(self.steps_to_come, self.print_to_log_file, self._free_memory)
        self._background = BackgroundWriter()
        self._steps_since_start = self._peak = 0

    def on_train_start(self) -> None:
        super().on_train_start()
        self.print_to_log_file(f"Data seed: {self._progress.seed}.")
        sizes = self.configuration_manager.batch_size, list(self.configuration_manager.patch_size)
        if self.papers_batch not in (None, sizes):
            self.print_to_log_file(
                f"The batch size and the patch, {sizes}, are the plans' and not the paper's, {self.papers_batch}. "
                "`nnunet-gmln plans --batch-size --patch-size` sets them."
            )
        for method in sorted({"train_step", "validation_step"} & set(self._overrides)):
            self.print_to_log_file(
                f"{type(self).__name__} overrides {method}, so each step waits for the device, and what does not "
                "go through ours takes no fast path and trains no further heads."
            )
        first_batches = (self._step_index(), self.current_epoch * self.num_val_iterations_per_epoch)
        for stream, loader in enumerate((self.dataloader_train, self.dataloader_val)):
            if isinstance(loader, DeviceLoader | SeededLoader):
                loader.start((self._progress.seed, self.local_rank, stream), first_batches[stream])

    def run_training(self) -> None:
        self.on_train_start()
        try:
            while self.current_epoch < self.num_epochs:
                self.on_epoch_start()
                self._train_epoch()
                with torch.no_grad():
                    self.on_validation_epoch_start()
                    steps = range(self.num_val_iterations_per_epoch)
                    outputs = [self.validation_step(next(self.dataloader_val)) for _ in steps]
                    self.on_validation_epoch_end(on_host(outputs))
                self.on_epoch_end()
        finally:
            for loader in (self.dataloader_train, self.dataloader_val):
                if isinstance(loader, DeviceLoader | SeededLoader):
                    loader.close()
            self._stepper.stop()  # the final validation needs the graphs' memory
            self._background.wait()
        self.on_train_end()

    def _train_epoch(self) -> None:
        self.on_train_epoch_start()
        recorded: list[dict[str, Any]] = []
        pending: list[dict[str, Any]] = []
        began, untimed = monotonic(), 0
        while len(self._progress.epoch_losses) + len(pending) < self.num_iterations_per_epoch:
            if pending and self.save_is_due() and self.local_rank == 0:
                recorded += self._record(pending, ends_the_epoch=False)
                timed = len(pending) - untimed
                self._save_within_epoch((monotonic() - began) / timed if timed else None)
                pending, began, untimed = [], monotonic(), 0
            if isinstance(self.lr_scheduler, Schedule):
                self.lr_scheduler.set_step(self._step_index() + len(pending))
            pending.append(self.train_step(self._training_batch(self._step_index() + len(pending))))
            self._after_a_step()
            if self._steps_since_start == 1:  # it includes the trial
                began, untimed = monotonic(), 1
        self.on_train_epoch_end(recorded + self._record(pending, ends_the_epoch=True))
        self._progress.epoch_losses = []

    def _training_batch(self, step: int) -> dict[str, Any]:
        batch = next(self.dataloader_train)
        if self.recipe.channel_dropout:  # here, so that it holds for every loader
            random = np.random.default_rng([self._progress.seed, self.local_rank, _DROPOUT_STREAM, step])
            drop_channels(batch["data"], self.recipe.channel_dropout, random)
        return batch

    def _step_index(self) -> int:
        return int(self.current_epoch * self.num_iterations_per_epoch + len(self._progress.epoch_losses))

    def steps_to_come(self) -> int:
        """How long a start-up has to repay itself."""
        return int(self.num_epochs * self.num_iterations_per_epoch - self._step_index())

    def _learner(self) -> Learner:
        is_ours = isinstance(self.lr_scheduler, Schedule) and self.lr_scheduler.optimizer is self.optimizer
        return Learner(
            self.network,
            self.loss,
            self.optimizer,
            self.label_manager,
            self.grad_scaler,
            not is_ours,
            self.network is self._with_training_heads,
        )

    def train_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        output = self._stepper.train(self._learner(), batch)
        return on_host([output])[0] if "train_step" in self._overrides else output

    def validation_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        output = self._stepper.validate(self._learner(), batch)
        return on_host([output])[0] if "validation_step" in self._overrides else output

    def _after_a_step(self) -> None:
        self._steps_since_start += 1
        if self._steps_since_start == _STEPS_TO_SETTLE:
            self.peak_memory()
        if self._cache is not None and self._steps_since_start >= _STEPS_TO_SETTLE:
            self._cache.share_device()

    def _free_memory(self) -> bool:
        """A rank that tried a step again would fall out of step with the others."""
        return self._cache is not None and not self.is_ddp and self._cache.free_device_memory()

    def _record(self, outputs: list[dict[str, Any]], *, ends_the_epoch: bool) -> list[dict[str, Any]]:
        outputs = on_host(outputs)
        self._count_steps(outputs, ends_the_epoch=ends_the_epoch)
        return outputs

    def on_train_epoch_end(self, train_outputs: list[dict[str, Any]]) -> None:
        self.logger.log("train_losses", self._progress.epoch_loss, self.current_epoch)

    def on_validation_epoch_end(self, val_outputs: list[dict[str, Any]]) -> None:
        keys = ("tp_hard", "fp_hard", "fn_hard")
        counts = torch.tensor(np.sum([[output[key] for key in keys] for output in val_outputs], 0, float))
        loss = torch.tensor(np.mean([output["loss"] for output in val_outputs], dtype=float))
        if self.is_ddp:
            counts, loss = counts.to(self.device), loss.to(self.device)
            dist.all_reduce(loss.div_(dist.get_world_size()))
            dist.all_reduce(counts)
        hits, false_alarms, misses = counts
        dice = 2 * hits / (2 * hits + false_alarms + misses)
        # With no foreground in any patch the mean is NaN, which would stay in the moving average for good.
        self.logger.log("mean_fg_dice", dice.nanmean().nan_to_num().item(), self.current_epoch)
        self.logger.log("dice_per_class_or_region", dice.tolist(), self.current_epoch)
        self.logger.log("val_losses", loss.item(), self.current_epoch)

    def on_epoch_end(self) -> None:
        self.logger.log("epoch_end_timestamps", time(), self.current_epoch)
        self.peak_memory()
        curves = with_plain_numbers(self.logger.get_checkpoint())
        latest = {key: values[-1] for key, values in curves.items() if values}
        self.print_to_log_file(f"train_loss {latest['train_losses']:.4f}")
        self.print_to_log_file(f"val_loss {latest['val_losses']:.4f}")
        self.print_to_log_file("Pseudo dice", [round(dice, 4) for dice in latest["dice_per_class_or_region"]])
        self.print_to_log_file(
            f"Epoch time: {latest['epoch_end_timestamps'] - latest['epoch_start_timestamps']:.2f} s"
        )
        is_best = self._best_ema is None or latest["ema_fg_dice"] > self._best_ema
        if is_best:
            self._best_ema = latest["ema_fg_dice"]
            self.print_to_log_file(f"New best EMA pseudo Dice: {self._best_ema:.4f}")
        if self.current_epoch == 0 or self.save_is_due():
            self.save_checkpoint(str(self._fold.path / LATEST_CHECKPOINT))
        if is_best:
            self.save_checkpoint(str(self._fold.path / BEST_CHECKPOINT))
        if self.local_rank == 0:
            self._background.plot_if_due(curves, self.output_folder)
        self.current_epoch += 1
        self.report_time_left()

    def on_train_end(self) -> None:
        if self.local_rank == 0:
            plot_progress(self.logger.get_checkpoint(), self.output_folder)
        if self._cache is not None:
            self._cache.clear()  # the final validation needs the memory
        super().on_train_end()

    def peak_memory(self) -> int:
        """The case cache aside. It is also read while the cache fills, since the peak may come before that."""
        self._peak = max(self._peak, super().peak_memory() - (self._cache.most_bytes if self._cache else 0))
        return self._peak

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        mirrors = 2 ** len(self.inference_allowed_mirroring_axes or ())
        shape = self.configuration_manager.median_image_size_in_voxels
        patch = self.configuration_manager.patch_size
        tiles = prod(max(1, ceil(2 * side / tile) - 1) for side, tile in zip(shape, patch, strict=True))
        inference.attach(self.network, self.print_to_log_file).expect(
            len(self.do_split()[1]) * tiles * mirrors
        )
        try:
            super().perform_actual_validation(save_probabilities)
        finally:
            inference.detach(self.network)

    def _save_within_epoch(self, seconds_per_step: float | None) -> None:
        left = (
            seconds_per_step
            and f" About {duration(seconds_per_step * self.steps_to_come())} of training left."
        )
        self.print_to_log_file(
            f"Step {len(self._progress.epoch_losses)} of {self.num_iterations_per_epoch}: train_loss "
            f"{self._progress.epoch_loss:.4f}.{left or ''}"
        )
        self.current_epoch -= 1  # a checkpoint names the epoch after the current one as the next to run
        self.save_checkpoint(str(self._fold.path / LATEST_CHECKPOINT))
        self.current_epoch += 1

    def write_checkpoint(self, path: Path) -> None:
        checkpoint = checkpointing.checkpoint_of(
            self,
            network=self.network_without_trainer(),
            channel_dropout=self.recipe.channel_dropout,
            defaults=self._defaults_version,
            progress=asdict(self._progress),
        )
        self._background.save(checkpoint, path)
        if path.name == FINAL_CHECKPOINT:
            self._background.wait()  # stock deletes the latest checkpoint next

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        checkpointing.restore(self, Path(filename_or_checkpoint))

    def after_loading(self, filename_or_checkpoint: str) -> None:
        # A subclass that writes its own checkpoints starts the epoch anew.
        with suppress(InputError, KeyError):
            ours = read_checkpoint(Path(filename_or_checkpoint), verified=False)[OUR_KEY]
            self._progress = Progress(**ours["progress"])
        self._progress.steps = self._step_index()  # which earlier releases did not store
