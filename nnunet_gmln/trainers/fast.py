"""The training loop on our data pipeline and step."""

from dataclasses import asdict
from functools import partial
from math import ceil, prod
from pathlib import Path
from time import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nnunet_gmln.errors import InputError
from nnunet_gmln.runtime import inference
from nnunet_gmln.runtime.choice import choose
from nnunet_gmln.runtime.graphs import Replayed
from nnunet_gmln.runtime.paths import requested_words
from nnunet_gmln.runtime.runner import Runner
from nnunet_gmln.runtime.setup import prepare_process
from nnunet_gmln.trainers.background import BackgroundWriter
from nnunet_gmln.trainers.data.loader import DeviceLoader
from nnunet_gmln.trainers.optimisers import learning_rate_at
from nnunet_gmln.trainers.parts import TrainerParts
from nnunet_gmln.trainers.progress import Progress
from nnunet_gmln.trainers.progress_plot import plot_progress
from nnunet_gmln.trainers.step import Learner, Steps
from nnunet_gmln.trainers.step_trial import TrainingStep

CHECKPOINT_KEY = "nnunet_gmln"
CHECKPOINT_FORMAT = 1

_STEPS_TO_SETTLE = Replayed.WARM_UP_CALLS + 2  # by then a step has taken the memory that it needs


class FastTrainer(TrainerParts):
    """Results of steps stay on the device until the epoch ends or a checkpoint is due."""

    device: torch.device
    current_epoch: int
    _best_ema: float | None

    def initialize(self) -> None:
        if self.my_init_kwargs["device"].type == "cpu":
            self.device = torch.device("cpu")  # stock puts every rank on a GPU
        requested_words()  # a misspelt one is refused before any results are moved
        prepare_process(self.device)
        super().initialize()
        self._runner: Runner[Steps] | None = None
        self._rate: float | None = None
        self._peak = 0
        self._progress = Progress() if self.recipe.seed is None else Progress(self.recipe.seed)
        self._background = BackgroundWriter()
        self._steps_since_start = 0

    def on_train_start(self) -> None:
        super().on_train_start()
        self.print_to_log_file(f"Data seed: {self._progress.seed}.")
        first_batches = (self._step_index(), self.current_epoch * self.num_val_iterations_per_epoch)
        for stream, loader in enumerate((self.dataloader_train, self.dataloader_val)):
            if isinstance(loader, DeviceLoader):
                loader.start((self._progress.seed, self.local_rank, stream), first_batches[stream])

    def steps_to_come(self) -> int:
        """How long a start-up has to repay itself."""
        return int(self.num_epochs * self.num_iterations_per_epoch - self._step_index())

    def _runner_for(self, batch: list[Tensor]) -> Runner[Steps]:
        """The path is chosen at the first step, by a trial on its batch."""
        if self._runner is None:
            learner = Learner(self.network, self.loss, self.optimizer, self.label_manager, self.grad_scaler)
            workload = TrainingStep(learner, batch, has_scheduler=self.lr_scheduler is not None)
            choice = choose(workload, max(1, self.steps_to_come()), self.print_to_log_file)
            self.path_in_words = f"Training runs as {choice.paths[0]}: {choice.reason}."
            self.print_to_log_file(self.path_in_words)
            # A rank that tried a step again would fall out of step with the others.
            free_memory = self._cache.free_device_memory if self._cache and not self.is_ddp else bool
            self._runner = Runner(choice, partial(Steps, learner), self.print_to_log_file, free_memory)
        return self._runner

    def run_training(self) -> None:
        self.on_train_start()
        try:
            while self.current_epoch < self.num_epochs:
                self.on_epoch_start()
                self._train_epoch()
                with torch.no_grad():
                    self.on_validation_epoch_start()
                    steps = range(self.num_val_iterations_per_epoch)
                    self.on_validation_epoch_end(
                        [self.validation_step(next(self.dataloader_val)) for _ in steps]
                    )
                self.on_epoch_end()
        finally:
            for loader in (self.dataloader_train, self.dataloader_val):
                if isinstance(loader, DeviceLoader):
                    loader.close()
            if self._runner is not None:
                self._runner.stop()  # the final validation needs the graphs' memory
            self._background.wait()
        self.on_train_end()

    def _train_epoch(self) -> None:
        self.on_train_epoch_start()
        outputs: list[dict[str, Tensor]] = []
        while len(self._progress.epoch_losses) + len(outputs) < self.num_iterations_per_epoch:
            if outputs and self.save_is_due() and self.local_rank == 0:
                self._record(outputs, finished=False)
                outputs = []
                self._save_within_epoch()
            if self.lr_scheduler is None:
                self._rate = self._rate_at(self._step_index() + len(outputs))
            outputs.append(self.train_step(next(self.dataloader_train)))
        self.on_train_epoch_end(outputs)

    def _step_index(self) -> int:
        return int(self.current_epoch * self.num_iterations_per_epoch + len(self._progress.epoch_losses))

    def _rate_at(self, step: int) -> float:
        return learning_rate_at(step, self.recipe, self.num_iterations_per_epoch)

    def on_train_epoch_start(self) -> None:
        if self.lr_scheduler is not None:  # a subclass brought its own
            super().on_train_epoch_start()
            return
        self.network.train()
        rate = self._rate_at(self._step_index())
        self.print_to_log_file("")
        self.print_to_log_file(f"Epoch {self.current_epoch}")
        self.print_to_log_file(f"Current learning rate: {rate:.3g}")
        self.logger.log("lrs", rate, self.current_epoch)

    def _on_device(self, batch: dict[str, Any]) -> list[Tensor]:
        targets = batch["target"] if isinstance(batch["target"], list) else [batch["target"]]
        return [tensor.to(self.device, non_blocking=True) for tensor in (batch["data"], *targets)]

    def train_step(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        tensors = self._on_device(batch)
        loss, skipped = self._runner_for(tensors).run(lambda steps: steps.train(*tensors, rate=self._rate))
        self._steps_since_start += 1
        if self._steps_since_start == _STEPS_TO_SETTLE:
            self.peak_memory()
        if self._cache is not None and self._steps_since_start >= _STEPS_TO_SETTLE:
            self._cache.share_device()
        return {"loss": loss, "skipped": skipped}

    def _record(self, outputs: list[dict[str, Tensor]], *, finished: bool) -> None:
        losses, skips = (
            torch.stack([output[key] for output in outputs]).tolist() for key in ("loss", "skipped")
        )
        self._progress.record(losses, skips)
        if any(skips):
            total = self._progress.skipped_steps
            self.print_to_log_file(f"Skipped {sum(skips)} steps that were not finite ({total} in this run).")
        self._progress.check_learning(finished=finished)

    def on_train_epoch_end(self, train_outputs: list[dict[str, Tensor]]) -> None:
        self._record(train_outputs, finished=self.current_epoch == self.num_epochs - 1)
        losses = [loss for loss in self._progress.epoch_losses if loss is not None]
        self.logger.log(
            "train_losses", float(np.mean(losses)) if losses else float("nan"), self.current_epoch
        )
        self._progress.epoch_losses = []

    def validation_step(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        tensors = self._on_device(batch)
        loss, counts, _ = self._runner_for(tensors).run(lambda steps: steps.validate(*tensors))
        return {"loss": loss, "counts": counts}

    def on_validation_epoch_end(self, val_outputs: list[dict[str, Tensor]]) -> None:
        loss = torch.stack([output["loss"] for output in val_outputs]).mean()
        counts = torch.stack([output["counts"] for output in val_outputs]).sum(0)
        if self.is_ddp:
            dist.all_reduce(loss.div_(dist.get_world_size()))
            dist.all_reduce(counts)
        hits, false_alarms, misses = counts.double()
        dice = 2 * hits / (2 * hits + false_alarms + misses)
        # With no foreground in any patch the mean is NaN, which would stay in the moving average for good.
        self.logger.log("mean_fg_dice", dice.nanmean().nan_to_num().item(), self.current_epoch)
        self.logger.log("dice_per_class_or_region", dice.tolist(), self.current_epoch)
        self.logger.log("val_losses", loss.item(), self.current_epoch)

    def on_epoch_end(self) -> None:
        self.logger.log("epoch_end_timestamps", time(), self.current_epoch)
        self.peak_memory()
        curves = self.logger.get_checkpoint()
        latest = {key: values[-1] for key, values in curves.items()}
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
            self.save_checkpoint(str(Path(self.output_folder, "checkpoint_latest.pth")))
        if is_best:
            self.save_checkpoint(str(Path(self.output_folder, "checkpoint_best.pth")))
        if self.local_rank == 0:
            self._background.plot_if_due(curves, self.output_folder)
        self.current_epoch += 1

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

    def _save_within_epoch(self) -> None:
        self.current_epoch -= 1  # a checkpoint names the epoch after the current one as the next to run
        self.save_checkpoint(str(Path(self.output_folder, "checkpoint_latest.pth")))
        self.current_epoch += 1

    def write_checkpoint(self, path: Path) -> None:
        """Stock's checkpoint, with only tensors and plain values, and our progress beside it."""
        finished_epochs = self.current_epoch + 1
        checkpoint = {
            "network_weights": self.network.state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "grad_scaler_state": self.grad_scaler and self.grad_scaler.state_dict(),
            "logging": {
                key: values[:finished_epochs] for key, values in self.logger.get_checkpoint().items()
            },
            "_best_ema": self._best_ema,
            "current_epoch": finished_epochs,
            "init_args": self.my_init_kwargs,
            "trainer_name": type(self).__name__,
            "inference_allowed_mirroring_axes": self.inference_allowed_mirroring_axes,
            CHECKPOINT_KEY: {"format": CHECKPOINT_FORMAT, "progress": asdict(self._progress)},
        }
        self._background.save(checkpoint, path)
        if path.name == "checkpoint_final.pth":
            self._background.wait()  # stock deletes the latest checkpoint next

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        if not self.was_initialized:
            self.initialize()
        checkpoint = torch.load(filename_or_checkpoint, map_location="cpu", weights_only=True)
        if checkpoint[CHECKPOINT_KEY]["format"] != CHECKPOINT_FORMAT:
            raise InputError(
                f"{filename_or_checkpoint} was written by a newer nnunet-gmln. Upgrade to use it."
            )
        self.check_continuable()
        self.network.load_state_dict(checkpoint["network_weights"])
        self.optimizer.load_state_dict(checkpoint["optimizer_state"])
        if checkpoint["grad_scaler_state"] and self.grad_scaler:
            self.grad_scaler.load_state_dict(checkpoint["grad_scaler_state"])
        self.logger.load_checkpoint(checkpoint["logging"])
        self.current_epoch, self._best_ema = checkpoint["current_epoch"], checkpoint["_best_ema"]
        self.inference_allowed_mirroring_axes = checkpoint["inference_allowed_mirroring_axes"]
        self._progress = Progress(**checkpoint[CHECKPOINT_KEY]["progress"])
