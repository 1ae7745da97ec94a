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
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_gmln.durations import duration
from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates import networks
from nnunet_gmln.plans_templates.recipe import Recipe
from nnunet_gmln.results.checkpoints import OUR_KEY, read_checkpoint, with_plain_numbers
from nnunet_gmln.results.fold import BEST_CHECKPOINT, FINAL_CHECKPOINT, LATEST_CHECKPOINT
from nnunet_gmln.runtime import inference
from nnunet_gmln.runtime.graphs import Replayed
from nnunet_gmln.runtime.paths import requested_words
from nnunet_gmln.runtime.setup import prepare_process
from nnunet_gmln.trainers import checkpointing, ranks
from nnunet_gmln.trainers.background import BackgroundWriter
from nnunet_gmln.trainers.data.augmentation import DeviceTransform
from nnunet_gmln.trainers.data.cache import CaseCache
from nnunet_gmln.trainers.data.dropout import drop_channels
from nnunet_gmln.trainers.data.loader import DeviceLoader
from nnunet_gmln.trainers.data.pipeline import SeededLoader, device_loaders
from nnunet_gmln.trainers.initial_weights import tune_initial_weights
from nnunet_gmln.trainers.losses import build_loss
from nnunet_gmln.trainers.optimisers import Schedule, build_optimiser
from nnunet_gmln.trainers.progress import Progress
from nnunet_gmln.trainers.progress_plot import plot_progress
from nnunet_gmln.trainers.safe import SafeTrainer
from nnunet_gmln.trainers.step import Learner
from nnunet_gmln.trainers.stepper import Stepper, on_host
from nnunet_gmln.trainers.training_heads import add_training_heads

_STEPS_TO_SETTLE = Replayed.WARM_UP_CALLS + 2  # by then a step has taken the memory that it needs
_DROPOUT_STREAM = 2  # of random numbers, after those of the two loaders


class FastTrainer(SafeTrainer):
    """Results of steps stay on the device until the epoch ends or a checkpoint is due."""

    usable_settings = frozenset(Recipe.model_fields)
    papers_batch: ClassVar[tuple[int, list[int]] | None] = None  # its size and its patch

    network: Any
    device: torch.device
    current_epoch: int
    enable_deep_supervision: bool
    _best_ema: float | None
    _cache: CaseCache | None = None
    _with_training_heads: nn.Module | None = None  # a subclass may replace the network later

    @classmethod
    def check_usable(cls, plans: dict[str, Any], configuration: str, device: torch.device) -> None:
        if configuration in plans["configurations"]:
            manager = PlansManager(plans).get_configuration(configuration)
            if len(manager.patch_size) != 3:
                raise InputError(
                    f"{cls.__name__} trains 3-D networks, and {configuration} is 2-D. Use 3d_fullres."
                )
            if manager.previous_stage_name is not None:
                raise InputError(
                    f"{configuration} is a cascade, whose extra input channels {cls.__name__} does not load or "
                    "augment. Use 3d_fullres."
                )
            if cls.network_without_trainer():
                networks.network_and_settings(cls.network_name, manager)
        if device.type not in ("cuda", "cpu"):
            raise InputError(f"{cls.__name__} runs on cuda and cpu, not on {device.type}.")
        requested_words()
        super().check_usable(plans, configuration, device)

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        sizes = num_input_channels, num_output_channels
        network = networks.build_network(
            cls.network_name,
            configuration_manager,
            *sizes,
            deep_supervision=enable_deep_supervision,
            absent_channels=cls.recipe_for(plans_manager.plans).channel_dropout > 0,
        )
        inference.attach(network)  # for nnUNetv2_predict
        return network

    def build_parts(self) -> None:
        """As stock does, but `self.network` stays the plain module: the step compiles it and averages over ranks."""
        if self.my_init_kwargs["device"].type == "cpu":
            self.device, self.grad_scaler = torch.device("cpu"), None  # stock puts every rank on a GPU
        prepare_process(self.device)
        self._set_batch_size_and_oversample()
        plans, configuration = self.plans_manager, self.configuration_manager
        self.num_input_channels = determine_num_input_channels(plans, configuration, self.dataset_json)
        if self.recipe.channel_dropout and self.num_input_channels < 2:
            raise InputError("channel_dropout needs a dataset with two channels or more.")
        sizes = self.num_input_channels, self.label_manager.num_segmentation_heads
        network = networks.build_as_a_trainer_does(
            self.build_network_architecture,
            plans,
            configuration,
            *sizes,
            deep_supervision=self.enable_deep_supervision,
        )
        self.network = inference.detach(network)
        self._prepare_network()
        self.network.to(self.device)
        if self.is_ddp:
            self.network = ranks.shared(self.network, has_own_step="train_step" in self._overrides)
        self.optimizer, scheduler = self.configure_optimizers()
        self.lr_scheduler = scheduler or Schedule(self.optimizer, self._follow_attributes())
        self.loss = self._build_loss()
        self.dataset_class = infer_dataset_class(self.preprocessed_dataset_folder)
        self.was_initialized = True
        self.logger.update_config(
            {"hparas": self.recipe.model_dump() | {"batch_size": configuration.batch_size}}
        )

        self._stepper = Stepper(self.steps_to_come, self.print_to_log_file, self._free_memory)
        self._background = BackgroundWriter()
        self._steps_since_start = self._peak = 0

    def _prepare_network(self) -> None:
        has_own_switch = "set_deep_supervision_enabled" in self._overrides
        if self.enable_deep_supervision and not (
            has_own_switch or networks.has_deep_supervision(self.network)
        ):
            self.enable_deep_supervision = False
            if self.recipe.training_heads and add_training_heads(self.network):
                self._with_training_heads = self.network
        if self.recipe.initial_weights == "tuned":
            tune_initial_weights(self.network, self.label_manager)

    def _do_i_compile(self) -> bool:
        return False

    def optimiser_and_schedule(self) -> tuple[Any, Any]:
        optimiser = build_optimiser(self.network, self.recipe)
        return optimiser, Schedule(optimiser, self.recipe)

    def _build_loss(self) -> nn.Module:
        return build_loss(
            self.label_manager,
            self._get_deep_supervision_scales(),
            batch_dice=self.configuration_manager.batch_dice,
            over_ranks=self.is_ddp,
            trains_last_head=self._output_strides() is not None,
        )

    def _output_strides(self) -> tuple[int, ...] | None:
        return getattr(getattr(self.network, "decoder", None), "output_strides", None)

    def _get_deep_supervision_scales(self) -> list[list[float]] | None:
        if self.enable_deep_supervision and (strides := self._output_strides()):
            return [[1 / stride] * 3 for stride in strides]
        return super()._get_deep_supervision_scales()

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        networks.set_deep_supervision(self.network, enabled and self.enable_deep_supervision)

    def plot_network_architecture(self) -> None:
        """Stock's drawing needs a package that no longer works."""

    def get_device_transforms(self) -> list[DeviceTransform]:
        """Further augmentation of each training patch, after nnU-Net's and on the device."""
        return []

    def _reason_for_stock_loader(self) -> str | None:
        for method in {"get_training_transforms", "get_validation_transforms"} & set(self._overrides):
            return f"{type(self).__name__} overrides {method}"
        if self.recipe.loader == "stock" and self.recipe.augmentation != "nnunet":
            raise InputError(f"loader=stock cannot give augmentation={self.recipe.augmentation}.")
        return "the recipe asks for it" if self.recipe.loader == "stock" else None

    def settings_as_run(self) -> dict[str, Any]:
        return super().settings_as_run() | ({"loader": "stock"} if self._reason_for_stock_loader() else {})

    def get_dataloaders(self) -> tuple[Any, Any]:
        if (reason := self._reason_for_stock_loader()) is None:
            training, validation = device_loaders(self, self.recipe, self.get_device_transforms())
            self._cache = training.cache
            return training, validation
        if self.get_device_transforms():
            raise InputError(f"get_device_transforms needs our loader, which is not used because {reason}.")
        self.print_to_log_file(f"Using nnU-Net's CPU loader, which is slower, because {reason}.")
        stocks = super().get_dataloaders()
        return stocks if self.recipe.seed is None else (SeededLoader(stocks[0]), SeededLoader(stocks[1]))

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
        began = monotonic()
        while len(self._progress.epoch_losses) + len(pending) < self.num_iterations_per_epoch:
            if pending and self.save_is_due() and self.local_rank == 0:
                recorded += self._record(pending, ends_the_epoch=False)
                self._save_within_epoch((monotonic() - began) / len(pending))
                pending, began = [], monotonic()
            if isinstance(self.lr_scheduler, Schedule):
                self.lr_scheduler.set_step(self._step_index() + len(pending))
            pending.append(self.train_step(self._training_batch(self._step_index() + len(pending))))
            self._after_a_step()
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

    def _save_within_epoch(self, seconds_per_step: float) -> None:
        self.print_to_log_file(
            f"Step {len(self._progress.epoch_losses)} of {self.num_iterations_per_epoch}: train_loss "
            f"{self._progress.epoch_loss:.4f}. "
            f"About {duration(seconds_per_step * self.steps_to_come())} of training left."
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
