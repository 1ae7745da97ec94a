"""One training or validation step. Nothing in it waits for the device, so it can be recorded as a CUDA graph."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException

from nnunet_gmln.architectures.ops.graphs import Replayed, TensorFunction
from nnunet_gmln.trainers.losses import confusion_counts

MAX_GRADIENT_NORM = 12


def precision_for(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


class Steps:
    """`train` and `validate` take the images and then each head's target, all on the device."""

    def __init__(
        self,
        network: nn.Module,
        loss: nn.Module,
        optimizer: torch.optim.Optimizer,
        labels: LabelManager,
        *,
        precision: torch.dtype,
        report: Callable[[str], object],
    ) -> None:
        self._network, self._loss, self._optimizer, self._labels = network, loss, optimizer, labels
        self._precision, self._report = precision, report
        self._device = next(network.parameters()).device
        self._forward: Callable[..., Any] = network
        self._criterion: Callable[..., Tensor] = loss
        self._statistics = list(network.buffers())
        self._skips_on_device = getattr(optimizer, "_step_supports_amp_scaling", False)
        self._rate = torch.zeros((), device=self._device)
        self.scaler = torch.GradScaler(self._device.type, enabled=precision == torch.float16)
        self.train: TensorFunction = self._train
        self.validate: TensorFunction = self._validate

    def compile(self, *, with_loss: bool) -> None:
        self._forward = torch.compile(self._network, dynamic=False)
        if with_loss:
            self._criterion = torch.compile(self._loss, dynamic=False)

    def record_graphs(self) -> None:
        if self._skips_on_device:
            self.train = Replayed(self._train, self._report)
        else:
            self._report("Training is slower without a CUDA graph: it needs a fused optimiser.")
        self.validate = Replayed(self._validate, self._report)

    def set_learning_rate(self, rate: float) -> None:
        # A recorded step reads the rate from the device.
        value = self._rate.fill_(rate) if isinstance(self.train, Replayed) else rate
        for group in self._optimizer.param_groups:
            group["lr"] = value

    def _train(self, images: Tensor, *targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss, and whether the step was skipped for not being finite."""
        statistics_before = [statistic.clone() for statistic in self._statistics]
        loss = self._falling_back_to_eager(self._backward, images, targets)
        parameters = [parameter for parameter in self._network.parameters() if parameter.grad is not None]
        if dist.is_initialized():
            average_over_ranks(
                [loss, *(parameter.grad for parameter in parameters if parameter.grad is not None)]
            )
        self.scaler.unscale_(self._optimizer)
        skipped = ~(nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM) + loss).isfinite()
        if self._skips_on_device:
            self._optimizer.found_inf = skipped.float()  # type: ignore[attr-defined]
        if self._skips_on_device or not skipped:
            self._optimizer.step()
        self.scaler.update()
        for statistic, before in zip(self._statistics, statistics_before, strict=True):
            statistic.copy_(before.where(skipped, statistic))
        return loss, skipped

    def _backward(self, images: Tensor, targets: Sequence[Tensor]) -> Tensor:
        self._optimizer.zero_grad()
        _, loss = self._logits_and_loss(images, targets)
        self.scaler.scale(loss).backward()
        return loss.detach()

    @torch.no_grad()
    def _validate(self, images: Tensor, *targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss and `confusion_counts`."""
        logits, loss = self._falling_back_to_eager(self._logits_and_loss, images, targets)
        return loss, confusion_counts(logits, targets[0], self._labels)

    def _logits_and_loss(self, images: Tensor, targets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        with self._autocast():
            outputs = self._forward(images)
        if isinstance(outputs, Tensor):
            return outputs, self._criterion(outputs.float(), targets[0])
        return outputs[0], self._criterion([output.float() for output in outputs], list(targets))

    def _autocast(self) -> AbstractContextManager[Any]:
        if self._precision == torch.float32:
            return nullcontext()
        return torch.autocast(self._device.type, self._precision, cache_enabled=False)

    def _falling_back_to_eager(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except TorchDynamoException as error:
            self._report(
                f"Training goes on without torch.compile, which is slower. Compiling failed: {error}"
            )
            self._forward, self._criterion = self._network, self._loss
            return function(*arguments)


def average_over_ranks(tensors: Iterable[Tensor]) -> None:
    """In place, as one message. Unlike DistributedDataParallel, this needs no hooks and runs on any backend."""
    tensors = list(tensors)
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    dist.all_reduce(flat)
    parts = flat.div_(dist.get_world_size()).split([tensor.numel() for tensor in tensors])
    torch._foreach_copy_(
        tensors, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
    )
