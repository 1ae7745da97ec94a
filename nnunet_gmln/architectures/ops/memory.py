"""Where large tensors come from, and which of them are made twice rather than kept."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nnunet_gmln.architectures.ops.forms import uses_cpu_kernels

_LARGE_BYTES, _ALIGNMENT = 2**22, 64
_LARGE_BATCH = 2**21  # voxels
_CACHE_BYTES = 2**21  # of one core


def is_short_of_memory(x: Tensor, stride: int = 1) -> bool:
    """Training on a large batch in fp32 on a CPU is. x has 1 / `stride` of the patch's sides."""
    is_large = x.shape[:4].numel() * stride**3 >= _LARGE_BATCH
    return is_large and uses_cpu_kernels(x) and x.dtype.itemsize > 2 and torch.is_grad_enabled()


def run_again[Result](layers: Callable[[], Result]) -> Result:
    """Keeps nothing for the backward pass, which runs the layers until it has what it needs."""
    return checkpoint(layers, use_reentrant=False, preserve_rng_state=False)


def recomputed[Result](owner: nn.Module, layers: Callable[[], Result], x: Tensor, stride: int = 1) -> Result:
    """For cheap layers on x. An `owner` with running statistics would move them twice, so it runs once."""
    return run_again(layers) if is_short_of_memory(x, stride) and not list(owner.buffers()) else layers()


def slabs(x: Tensor) -> list[tuple[slice, slice]]:
    """Indices that cut [B, D, ...] along D into pieces that stay in the cores' caches."""
    thickness = max(1, torch.get_num_threads() * _CACHE_BYTES // x[:, 0].nbytes)
    return [(slice(None), slice(start, start + thickness)) for start in range(0, x.shape[1], thickness)]


def new_like(x: Tensor, *, roomy: bool = False) -> Tensor:
    """A contiguous tensor without values. A `roomy` one is sure to leave a hole that PyTorch can reuse.

    glibc needs spare bytes to align PyTorch's blocks, so none fits the hole that one of its size has left, and the
    heap grows instead. NumPy's blocks do fit.
    """
    if not uses_cpu_kernels(x) or x.nbytes < _LARGE_BYTES:
        return x.new_empty(x.shape)
    block = np.empty(x.nbytes, np.uint8)
    if roomy or block.ctypes.data % _ALIGNMENT:  # such a hole would be aligned
        del block
        block = np.empty(x.nbytes + 4 * _ALIGNMENT, np.uint8)
    values = torch.frombuffer(block, dtype=x.dtype, count=x.numel(), offset=-block.ctypes.data % _ALIGNMENT)
    return values.view(x.shape).detach()  # no view, so that autograd can add to it in place
