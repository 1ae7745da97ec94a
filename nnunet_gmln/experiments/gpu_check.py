"""Checks each opt-in acceleration against the plain path on this machine, and times it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import perf_counter
from unittest.mock import patch

import torch
import torch.nn.functional as F
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor

from nnunet_gmln import acceleration
from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.ops.graphs import Replayed
from nnunet_gmln.hardware import synchronize
from nnunet_gmln.plans_templates.networks import NETWORKS
from nnunet_gmln.trainers.named import TRAINERS
from nnunet_gmln.trainers.optimisers import build_optimiser
from nnunet_gmln.trainers.step import Steps, precision_for

COMBINATIONS = ("graphs", "graphs,triton", "compile,graphs", "compile,graphs,triton")

_CALLS = Replayed.WARM_UP_CALLS + 4
_TOLERANCE = 0.1  # half precision rounds differently when passes are fused


@dataclass(frozen=True)
class Verdict:
    network: str
    accelerations: str
    problem: str | None
    step_seconds: float = float("nan")
    tile_seconds: float = float("nan")


@dataclass(frozen=True)
class _Trace:
    results: dict[str, Tensor]
    fallbacks: list[str]
    step_seconds: float
    tile_seconds: float


def check(device: torch.device, patch_size: Sequence[int], combinations: Sequence[str]) -> Iterator[Verdict]:
    torch.backends.cudnn.benchmark = True
    for network in NETWORKS:
        plain = _trace(network, "", device, patch_size)
        yield Verdict(network, "", _difference(plain, plain), plain.step_seconds, plain.tile_seconds)
        for combination in combinations:
            try:
                trace = _trace(network, combination, device, patch_size)
            except Exception as error:  # compilers and drivers raise all kinds
                yield Verdict(network, combination, f"{type(error).__name__}: {error}")
            else:
                yield Verdict(
                    network, combination, _difference(trace, plain), trace.step_seconds, trace.tile_seconds
                )


def _difference(trace: _Trace, plain: _Trace) -> str | None:
    for name, expected in plain.results.items():
        error = float((trace.results[name] - expected).norm() / expected.norm())
        if not error <= _TOLERANCE:
            return f"{name} off by {error:.0%}"
    return trace.fallbacks[0] if trace.fallbacks else None


@contextmanager
def _accelerated(combination: str) -> Iterator[None]:
    torch.compiler.reset()
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, {acceleration.VARIABLE: combination}))
        stack.enter_context(ops.forced_form("triton" if acceleration.is_enabled("triton") else "gpu"))
        yield


def _trace(name: str, combination: str, device: torch.device, patch_size: Sequence[int]) -> _Trace:
    """Trains from a fixed seed on changing batches and rates, then predicts with two sets of weights."""
    torch.manual_seed(0)
    network, other = (NETWORKS[name](4, 3).to(device) for _ in range(2))
    initial = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    images = [
        F.avg_pool3d(torch.randn(2, 4, *patch_size, device=device), 5, 1, 2) * 10 for _ in range(_CALLS)
    ]
    batches = [(image, image[:, :3].argmax(1, keepdim=True)) for image in images]
    recipe = TRAINERS[f"nnUNetTrainer{name}"].default_recipe
    loss = DC_and_CE_loss({"do_bg": False, "ddp": False}, {}, dice_class=MemoryEfficientSoftDiceLoss)
    labels = LabelManager({"background": 0, "first": 1, "second": 2}, None)
    fallbacks: list[str] = []
    with _accelerated(combination):
        optimiser = build_optimiser(network, recipe)
        steps = Steps(
            network, loss, optimiser, labels, precision=precision_for(device), report=fallbacks.append
        )
        if acceleration.is_enabled("compile"):
            steps.compile(with_loss=True)
        if acceleration.is_enabled("graphs"):
            steps.record_graphs()

        def train(index: int) -> Tensor:
            steps.set_learning_rate(recipe.learning_rate * (index / _CALLS) ** 2 / 10)
            return steps.train(*batches[index])[0]

        losses = [train(0)]  # at rate 0, so that the gradients belong to the same weights
        gradients = torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None])
        later_losses, step_seconds = _timed(train, range(1, _CALLS), device)
        moved = torch.stack([(p - initial[key]).norm() for key, p in network.named_parameters()]).detach()
        network.eval()
        validation = [steps.validate(*batch)[0] for batch in batches]
        with torch.inference_mode(), torch.autocast(device.type, enabled=device.type == "cuda"):
            network.load_state_dict(initial)
            tiles, tile_seconds = _timed(lambda index: network(images[index][:1]), range(_CALLS), device)
            network.load_state_dict(other.state_dict())
            reloaded = network(images[0][:1])
    results = {
        "gradients": gradients,
        "training losses": torch.stack(losses + later_losses),
        "weight changes": moved,
        "validation losses": torch.stack(validation),
        "logits": torch.stack(tiles),
        "logits after a reload": reloaded,
    }
    return _Trace(
        {key: value.float().cpu() for key, value in results.items()}, fallbacks, step_seconds, tile_seconds
    )


def _timed(work: Callable[[int], Tensor], indices: range, device: torch.device) -> tuple[list[Tensor], float]:
    """Every result, and the shortest time."""
    results, seconds = [], []
    for index in indices:
        synchronize(device)
        start = perf_counter()
        results.append(work(index))
        synchronize(device)
        seconds.append(perf_counter() - start)
    return results, min(seconds)
