"""Prediction on the fastest path that has proved itself, for our predictor and for nnU-Net's."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import inf
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_gmln.architectures.base import with_infinity_for_nan
from nnunet_gmln.architectures.ops.weight_cache import tensors_of
from nnunet_gmln.runtime.allocator import limit_heap
from nnunet_gmln.runtime.choice import Report, choose
from nnunet_gmln.runtime.graphs import Replayed, TensorFunction
from nnunet_gmln.runtime.hardware import on_device
from nnunet_gmln.runtime.paths import SINGLE, RunPath, requested_words
from nnunet_gmln.runtime.runner import Runner
from nnunet_gmln.runtime.setup import prepare_process
from nnunet_gmln.runtime.workload import Workload

_FEWEST_TILES = 8  # of a job that has not said how long it is: one tile's mirrors
_WHY_SINGLE = "bf16 can change a small region, which only `nnunet-gmln predict` checks"


class Inference:
    """Gives single-precision logits for networks that differ only in their weights, such as folds.

    A job that runs past the length it was expected to have is taken to be half done, and chooses again.
    """

    def __init__(self, report: Report, *, sees_masks: bool = True) -> None:
        """Only a caller that `sees_masks` can tell when bf16 changes one. For others, a CPU stays in fp32."""
        self._report, self._sees_masks = report, sees_masks
        self._runner: Runner[_Forward] | None = None
        self._shape: Hashable = None
        self._tiles = self._chosen_until = self._first_trial = 0
        self._expected = _FEWEST_TILES
        self._is_exact = False
        self._said: set[str] = set()

    def expect(self, tiles: int, *, before_a_trial: int = 0) -> None:
        """At least this many more tiles will come. During the first `before_a_trial`, no trial starts."""
        self._expected, self._first_trial = self._tiles + tiles, self._tiles + before_a_trial

    @property
    def dtype(self) -> torch.dtype:
        return self._runner.path.dtype if self._runner and not self._is_exact else torch.float32

    @contextmanager
    def in_single_precision(self, why: str) -> Iterator[None]:
        if self.dtype != torch.float32:
            self._say(why, why)
        self._is_exact = True
        try:
            yield
        finally:
            self._is_exact = False

    def stop(self) -> None:
        self._runner = None

    @torch.inference_mode()
    def __call__(self, network: nn.Module, images: Tensor) -> Tensor:
        with on_device(images.device):
            if images.device.type == "cpu" and not self._sees_masks and requested_words() is None:
                prepare_process(images.device)
                self._say("blind", f"Prediction runs as fp32: {_WHY_SINGLE}.")
            elif not self._is_exact:
                logits = self._on_the_chosen_path(Tiles(network, images))
                if logits.sum().isfinite():
                    return logits
                if self.dtype == torch.float32:
                    return with_infinity_for_nan(logits)
                self._say("overflow", "Tiles that overflow in half precision are done again in fp32.")
            logits = torch.cat([_Forward(SINGLE)(network, tile[None]) for tile in images])
            limit_heap()
            return with_infinity_for_nan(logits)

    def _on_the_chosen_path(self, tiles: "Tiles") -> Tensor:
        runner = self._runner_for(tiles)
        self._tiles += len(tiles.images)
        if runner.path in tiles.logits:  # a trial in this process has done the work already
            return tiles.logits[runner.path]
        return runner.run(lambda forward: forward(tiles.network, tiles.images))

    def _runner_for(self, workload: "Tiles") -> Runner["_Forward"]:
        shape = workload.images.shape, workload.device
        if shape != self._shape:
            self._shape, self._runner = shape, None
        may_try = self._tiles >= self._first_trial
        if self._runner is None or (
            may_try and max(self._tiles + 1, self._expected / 2) > self._chosen_until
        ):
            prepare_process(workload.device)
            remaining = max(self._expected - self._tiles, self._tiles, 1)
            self._chosen_until = self._tiles + remaining if may_try else 0
            calls = remaining / len(workload.images)
            choice = choose(workload, calls, self._report, longest_trial=inf if may_try else 0)
            if self._runner is None or str(choice.paths[0]) not in self._said:
                self._runner = Runner(choice, _Forward, self._report)
            self._say(str(choice.paths[0]), f"Prediction runs as {choice.paths[0]}: {choice.reason}.")
        return self._runner

    def _say(self, subject: str, line: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            self._report(line)


class Tiles(Workload):
    trains = False

    def __init__(self, network: nn.Module, images: Tensor) -> None:
        super().__init__(network, images)
        self.logits: dict[RunPath, Tensor] = {}

    def probe(self, path: RunPath) -> "_TilesProbe":
        return _TilesProbe(self, path)


class _TilesProbe:
    def __init__(self, tiles: Tiles, path: RunPath) -> None:
        self._tiles, self._path, self._forward = tiles, path, _Forward(path)

    def warm_up(self) -> Tensor:
        return self._forward(self._tiles.network, -self._tiles.images)

    def results(self) -> dict[str, Tensor]:
        logits = self._tiles.logits[self._path] = self._forward(self._tiles.network, self._tiles.images)
        return {"the output": logits}


class _Forward:
    """One path's compiled code and recordings. A recording follows weights that are loaded in place."""

    def __init__(self, path: RunPath) -> None:
        self._path = path
        self._call: Callable[..., Any] = torch.compile(_call, dynamic=False) if path.compile else _call
        self._pool = torch.cuda.graph_pool_handle() if path.graphs else None
        self._recordings: dict[nn.Module, tuple[list[Tensor], TensorFunction]] = {}

    @torch.inference_mode()
    def __call__(self, network: nn.Module, images: Tensor) -> Tensor:
        function: TensorFunction = partial(self._call, _own_forward(network))
        with self._path.in_form(), self._path.autocast(images.device):
            if not self._path.graphs:
                return function(images)[0]
            if network in self._recordings:
                # The addresses are compared while the device works. Holding the tensors keeps the old ones valid.
                held, replayed = self._recordings[network]
                logits = replayed(images)[0]
                if [t.data_ptr() for t in held] == [t.data_ptr() for t in tensors_of(network)]:
                    return logits
            replayed = Replayed(function, self._pool)
            self._recordings[network] = [t.detach() for t in tensors_of(network)], replayed
            return replayed(images)[0]


def _own_forward(network: nn.Module) -> Callable[[Tensor], Any]:
    is_attached = isinstance(vars(network).get("forward"), _AttachedForward)
    return MethodType(type(network).forward, network) if is_attached else network


def _call(forward: Callable[[Tensor], Tensor], images: Tensor) -> Sequence[Tensor]:
    return [forward(images).float()]


class _AttachedForward:
    def __init__(self, network: nn.Module, report: Report = print) -> None:
        self._network, self.inference = network, Inference(report, sees_masks=False)

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return _AttachedForward, (self._network,)

    def __call__(self, images: Tensor) -> Any:
        network = self._network
        many_heads = getattr(getattr(network, "decoder", None), "deep_supervision", False)
        predicts = not (torch.compiler.is_compiling() or network.training or many_heads)
        if predicts and torch.is_inference_mode_enabled() and images.device.type in ("cpu", "cuda"):
            return self.inference(network, images)
        return type(network).forward(network, images)


def attach(network: nn.Module, report: Report = print) -> Inference:
    """nnU-Net's predictor only ever calls the network, so the choice of a path is put in front of `forward`."""
    forward = vars(network)["forward"] = _AttachedForward(network, report)
    return forward.inference


def detach(network: nn.Module) -> nn.Module:
    """Also from the modules inside it, since a user's network may wrap one of ours."""
    for module in network.modules():
        if isinstance(forward := vars(module).get("forward"), _AttachedForward):
            forward.inference.stop()
            del module.forward
    return network
