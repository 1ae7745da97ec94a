"""Counts a network's work without doing it."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from nnunet_gmln.architectures.ops import Form, forced_form


@dataclass(frozen=True)
class Cost:
    parameters: int
    multiply_accumulates: int
    feature_values: int


def count_cost(network: nn.Module, sample_shape: Sequence[int], form: Form = "cpu") -> Cost:
    """The cost of the operations that `network` really runs on one sample of [C, D, H, W], in that form."""
    weightless = deepcopy(network).to("meta").eval()
    with (
        torch.no_grad(),
        forced_form(form),
        FlopCounterMode(display=False) as flops,
        _OutputCounter() as outputs,
    ):
        weightless(torch.empty(1, *sample_shape, device="meta"))
    return Cost(sum(p.numel() for p in network.parameters()), flops.get_total_flops() // 2, outputs.values)


class _OutputCounter(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "overloadpacket", None) in flop_registry and isinstance(result, torch.Tensor):
            self.values += result.numel()
        return result
