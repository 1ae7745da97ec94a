"""Linear interpolation along one axis, which can also add up the taps of a convolution."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_gmln.architectures.ops.forms import uses_cpu_kernels
from nnunet_gmln.architectures.ops.memory import new_like
from nnunet_gmln.architectures.ops.weight_cache import once_per_shapes

_NUDGE = 2.0**-16


class _Axis(NamedTuple):
    side: int
    taps: int
    factor: int
    size: int


def interpolate(x: Tensor, factor: int, size: int | None = None) -> Tensor:
    """[N, side, J, taps, R] -> [N, size, J, R], where `size` crops `factor * side` at its far end.

    Each tap is interpolated, shifted as in a zero-padded convolution, and added to the others.
    """
    count, side, between, taps, _ = x.shape
    axis = _Axis(side, taps, factor, size or side * factor)
    if uses_cpu_kernels(x):
        return _Sparse.apply(x, axis, False).squeeze(3)
    # `matmul` would transpose and copy x to make one large product of it.
    matrix = _matrix(axis, x.device, x.dtype).expand(count, -1, -1)
    y = torch.bmm(matrix, x.transpose(2, 3).reshape(count, side * taps, -1))
    return y.view(count, axis.size, between, -1)


def add_interpolated_(total: Tensor, x: Tensor, factor: int) -> Tensor:
    """total + the trilinear interpolation of x, for [B, D, H, W, C] on a CPU. Without gradients it is in place."""
    return _AddBySlice.apply(total, x, factor)


@once_per_shapes
def _matrix(axis: _Axis, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[size, side * taps]. With factors that are powers of two, every entry is exact in half precision."""
    side, taps, factor, size = axis
    positions = ((torch.arange(side * factor, device=device) + 0.5) / factor - 0.5).clamp(0, side - 1)
    weights = (1 - (positions[:, None] - torch.arange(side, device=device)).abs()).clamp(min=0)
    padded = F.pad(weights.to(dtype), (0, 0, taps // 2, taps // 2))
    return torch.stack([padded[tap : tap + size] for tap in range(taps)], -1).flatten(1)


@partial(once_per_shapes, kept=64)
def _bags(
    axis: _Axis, transposed: bool, count: int, between: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """For each row of the result, the rows of the source that it adds up, and their weights."""
    matrix = _matrix(axis, torch.device("cpu"), dtype)
    matrix, taps, result_taps = (matrix.T, 1, axis.taps) if transposed else (matrix, axis.taps, 1)
    weights, columns = matrix.topk(int(matrix.count_nonzero(1).max()))
    if dtype == torch.bfloat16:  # ties are common, and `embedding_bag` would round them all away from zero
        nudges = _NUDGE * (-1) ** torch.arange(len(weights))[:, None]
        weights, columns = torch.cat([weights, nudges.to(dtype)], 1), torch.cat([columns, columns[:, :1]], 1)
    weights, columns = (t.view(1, -1, 1, result_taps, t.shape[1]) for t in (weights, columns))
    sides = torch.arange(count).view(-1, 1, 1, 1, 1) * (matrix.shape[1] // taps) + columns // taps
    rows = (sides * between + torch.arange(between).view(-1, 1, 1)) * taps + columns % taps
    return rows.flatten(0, 3).int(), weights.expand_as(rows).flatten(0, 3).contiguous()


class _Sparse(torch.autograd.Function):
    """Nearly all of the matrix is zero, and `embedding_bag` is PyTorch's fastest sparse product on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: _Axis, transposed: bool) -> Tensor:
        ctx.axis, ctx.transposed = axis, transposed
        count, _, between, _, width = x.shape
        rows, weights = _bags(axis, transposed, count, between, x.dtype)
        y = F.embedding_bag(
            rows, x.detach().contiguous().view(-1, width), mode="sum", per_sample_weights=weights
        )
        return y.view(count, -1, between, axis.taps if transposed else 1, width)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sparse.apply(gradient, ctx.axis, not ctx.transposed), None, None


def _along(x: Tensor, dimension: int, axis: _Axis, *, transposed: bool = False) -> Tensor:
    before, after = x.shape[:dimension], x.shape[dimension + 1 :]
    y = _Sparse.apply(x.reshape(before.numel(), -1, 1, 1, after.numel()), axis, transposed)
    return y.view(*before, -1, *after)


class _AddBySlice(torch.autograd.Function):
    """Each enlarged slice is added while it is in the cache."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, x: Tensor, factor: int) -> Tensor:
        ctx.axes = depth, height, width = [_Axis(x.shape[i], 1, factor, total.shape[i]) for i in (1, 2, 3)]
        y = new_like(total, roomy=True).copy_(total) if any(ctx.needs_input_grad) else total
        for small, weights in zip(
            x.unbind(1), _matrix(depth, x.device, torch.float64).T.tolist(), strict=True
        ):
            enlarged = _along(_along(small, 2, width), 1, height)
            for row, weight in enumerate(weights):
                if weight:
                    y[:, row].add_(enlarged, alpha=weight)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        of_x = gradient
        for dimension, axis in enumerate(ctx.axes, start=1):
            of_x = _along(of_x, dimension, axis, transposed=True)
        return gradient.detach(), of_x, None  # no longer a view, so autograd can add others to it in place
