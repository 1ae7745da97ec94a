"""One training or validation step. Nothing in it waits for the device, so it can be recorded as a CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn

from nnunet_gmln.runtime.graphs import Replayed, TensorFunction
from nnunet_gmln.runtime.paths import RunPath
from nnunet_gmln.trainers import ranks
from nnunet_gmln.trainers.losses import confusion_counts
from nnunet_gmln.trainers.optimisers import Muon, clip_gradients, set_rate
from nnunet_gmln.trainers.training_heads import all_heads, loss_over_heads

MAX_GRADIENT_NORM = 12


@dataclass(frozen=True)
class Learner:
    """What a step works with, on whichever path."""

    network: nn.Module
    loss: Callable[..., Tensor]
    optimizer: torch.optim.Optimizer
    labels: LabelManager
    scaler: torch.GradScaler | None = None  # for fp16
    has_own_schedule: bool = False
    has_training_heads: bool = False

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def skips_on_device(self) -> bool:
        return getattr(self.optimizer, "_step_supports_amp_scaling", False)


class Steps:
    """A learner's steps on one path. Both take the images and then each head's target, all on the device."""

    def __init__(self, learner: Learner, path: RunPath) -> None:
        self._optimizer, self._path = learner.optimizer, path
        self._rate = torch.zeros((), device=learner.device)
        # The recordings point at this, and nothing points back: they are freed the moment they are dropped.
        eager = _EagerSteps(learner, path)
        self._train: TensorFunction = eager.train
        self._validate: TensorFunction = eager.validate
        if path.graphs:
            pool = torch.cuda.graph_pool_handle()
            self._train, self._validate = Replayed(eager.train, pool), Replayed(eager.validate, pool)

    def train(self, *batch: Tensor) -> Sequence[Tensor]:
        """Returns the loss, and whether the step was skipped for not being finite."""
        rate = self._optimizer.param_groups[0]["lr"]
        if self._path.graphs:  # a recording reads the rate from the device
            set_rate(self._optimizer, self._rate.fill_(rate))
        try:
            with self._path.in_form():
                return self._train(*batch)
        finally:
            if self._path.graphs:
                set_rate(self._optimizer, rate)

    def validate(self, *batch: Tensor) -> Sequence[Tensor]:
        """Returns the loss, `confusion_counts` and the logits."""
        with self._path.in_form(), torch.no_grad():
            return self._validate(*batch)


class _EagerSteps:
    def __init__(self, learner: Learner, path: RunPath) -> None:
        self._learner, self._path = learner, path
        self._device = learner.device
        self._forward: Callable[..., Any] = learner.network
        self._criterion: Callable[..., Tensor] = learner.loss
        if path.compile:
            self._forward = torch.compile(learner.network, dynamic=False)
            self._criterion = torch.compile(learner.loss, dynamic=False)
        self._parameters = list(learner.network.parameters())
        self._statistics = list(learner.network.buffers())
        scales = path.precision == "fp16"
        self._scaler = (scales and learner.scaler) or torch.GradScaler(self._device.type, enabled=scales)
        if isinstance(learner.optimizer, Muon):
            learner.optimizer.precision = torch.bfloat16 if path.precision == "bf16" else torch.float32

    def train(self, images: Tensor, *targets: Tensor) -> tuple[Tensor, Tensor]:
        optimizer = self._learner.optimizer
        statistics_before = [statistic.clone() for statistic in self._statistics]
        optimizer.zero_grad()
        loss = self._training_loss(images, targets)
        self._scaler.scale(loss).backward()
        loss = loss.detach()
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if dist.is_initialized():
            ranks.average([loss, *gradients])
        self._scaler.unscale_(optimizer)
        skipped = ~(clip_gradients(self._parameters, MAX_GRADIENT_NORM) + loss).isfinite()
        if self._learner.skips_on_device:
            optimizer.found_inf = skipped.float()  # type: ignore[attr-defined]
        if self._learner.skips_on_device or not skipped:
            optimizer.step()
        self._scaler.update()
        for statistic, before in zip(self._statistics, statistics_before, strict=True):
            statistic.copy_(before.where(skipped, statistic))
        return loss, skipped

    def validate(self, images: Tensor, *targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, loss = self._logits_and_loss(images, targets)
        return loss, confusion_counts(logits, targets[0], self._learner.labels), logits

    def _training_loss(self, images: Tensor, targets: Sequence[Tensor]) -> Tensor:
        if not self._learner.has_training_heads:
            return self._logits_and_loss(images, targets)[1]
        with self._path.autocast(self._device), all_heads(self._learner.network):
            outputs = self._forward(images)
        return loss_over_heads(self._criterion, outputs, targets[0])

    def _logits_and_loss(self, images: Tensor, targets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        with self._path.autocast(self._device):
            outputs = self._forward(images)
        if isinstance(outputs, Tensor):
            return outputs, self._criterion(outputs.float(), targets[0])
        return outputs[0], self._criterion([output.float() for output in outputs], list(targets))
