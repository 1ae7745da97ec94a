"""Remembers what is derived from weights alone, such as merged kernels, and from shapes alone."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._guards import detect_fake_mode
from torch._utils import _flatten_dense_tensors

from nnunet_gmln.architectures.ops.forms import is_traced

_active_cache: ContextVar["WeightCache | None"] = ContextVar("weight_cache", default=None)


def tensors_of(network: nn.Module) -> list[Tensor]:
    """Its parameters and buffers. This runs for each tile, and PyTorch's own walks take milliseconds."""
    modules, tensors = [network], []
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
        tensors += [*module._parameters.values(), *module._buffers.values()]
    return [tensor for tensor in tensors if tensor is not None]


class WeightCache:
    """The results of `once_per_weights` functions for one network."""

    def __init__(self) -> None:
        self._weights: Tensor | None = None
        # The arguments are held with each result, so that their ids stay taken.
        self._results: dict[Hashable, tuple[Any, tuple[Any, ...]]] = {}
        self._derived_ids: set[int] = set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeightCache, ()  # ids mean nothing in a copy

    @contextmanager
    def following(self, network: nn.Module) -> Iterator[None]:
        """Serves the block from the cache, emptied first if any weight or statistic differs from last time.

        Values are compared because version counters miss `.data` edits and replayed CUDA graphs.
        """
        weights = _flatten_dense_tensors(
            [tensor for tensor in tensors_of(network) if tensor.is_floating_point()]
        )
        known = self._weights
        same_kind = known is not None and (known.device, known.dtype) == (weights.device, weights.dtype)
        if known is None or not same_kind or not torch.equal(known, weights):
            self._weights, self._results, self._derived_ids = weights, {}, set()
        token = _active_cache.set(self)
        try:
            yield
        finally:
            _active_cache.reset(token)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if not all(isinstance(t, nn.Parameter) or id(t) in self._derived_ids for t in tensors):
            return function(*arguments)
        key = (function, *(id(a) if isinstance(a, Tensor) else a for a in arguments))
        if key not in self._results:
            result = function(*arguments)
            self._results[key] = result, arguments
            self._derived_ids.update(map(id, result if isinstance(result, tuple | list) else [result]))
        return self._results[key][0]


def once_per_weights[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a function that depends only on parameters and on hashable, positional settings."""

    @wraps(function)
    def cached(*arguments: Any) -> Any:
        cache = None if torch.compiler.is_compiling() else _active_cache.get()
        return function(*arguments) if cache is None else cache.call(function, arguments)

    return cast(Function, cached)


def once_per_shapes[Function: Callable[..., Any]](function: Function, *, kept: int | None = None) -> Function:
    """Marks a function that makes constant tensors from hashable settings, in training too.

    By default none is ever dropped, since a CUDA graph may point at it.
    """
    remembered = lru_cache(kept)(torch.inference_mode(False)(function))

    @wraps(function)
    def cached(*arguments: Any) -> Any:
        return (function if is_traced() or detect_fake_mode() else remembered)(*arguments)

    return cast(Function, cached)
