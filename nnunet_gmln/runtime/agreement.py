"""Whether a path's results are those of single precision, up to rounding.

Rounding moves some gradients by 1% and others by 100%, so no one bound could both pass half precision and show
a single wrong layer. Each result's bound is therefore measured, by rounding in single precision.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

Results = Mapping[str, Tensor]
Reference = dict[str, tuple[Tensor, float]]  # each result, and how far from it a path may be

ROUNDING_GRIDS = (1.0, 1.3)  # one sample of the noise can be small by chance

_OUTPUT_SHARE, _GRADIENT_SHARE = 0.05, 0.25
_NOISE_FACTOR = 4
_FACTOR_WITHOUT_SIGNAL = 100  # a bias before a norm has no gradient, and only garbage in it would matter
_SHARE_OF_ITS_WEIGHTS = 0.01  # There both the gradient and its measured noise are chance, and set no scale.


class Rounding(TorchDispatchMode):
    """Rounds what convolutions and matrix products read and write, to bf16's digits on a stretched grid."""

    def __init__(self, grid: float) -> None:
        super().__init__()
        self._grid = grid

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "overloadpacket", None) not in flop_registry:
            return func(*args, **(kwargs or {}))
        result = func(*tree_map_only(Tensor, lambda x: self._round_(x.clone()), args), **(kwargs or {}))
        return tree_map_only(Tensor, self._round_, result)

    def _round_(self, x: Tensor) -> Tensor:
        return x.copy_(x.mul_(self._grid).bfloat16()).div_(self._grid) if x.dtype == torch.float32 else x


def reference_from(exact: Results, rounded: Sequence[Results]) -> Reference:
    reference = {}
    for name, value in exact.items():
        size, noise = _size(value), max((_size(other[name] - value) for other in rounded), default=0)
        share = _OUTPUT_SHARE if name.endswith(("output", "loss")) else _GRADIENT_SHARE
        bound = share * size + noise * (_NOISE_FACTOR if size > noise else _FACTOR_WITHOUT_SIGNAL)
        if name.endswith(".bias") and (weight := exact.get(f"{name.removesuffix('bias')}weight")) is not None:
            bound += _SHARE_OF_ITS_WEIGHTS * _size(weight)
        reference[name] = value, bound
    return reference


def disagreement(results: Results, reference: Reference) -> str | None:
    """Names the result that is furthest beyond its bound, if any is."""
    excess = {}
    for name, (expected, bound) in reference.items():
        if name not in results:
            return f"{name} is missing"
        if not results[name].isfinite().all():
            return f"{name} is not finite"
        if (error := _size(results[name] - expected)) > bound:
            excess[name] = error / max(bound, 1e-30), error / max(_size(expected), 1e-30)
    if not excess:
        return None
    worst = max(excess, key=excess.__getitem__)
    return f"{worst} is off by {100 * excess[worst][1]:.3g}%"


def _size(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))
