"""Per-channel statistics and affine maps on [B, ..., C], the two halves of every norm.

Their gradients are written out, so that no single-precision copy of a volume is kept for the backward pass.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from nnunet_gmln.architectures.ops.forms import form_for, precise_dtype
from nnunet_gmln.architectures.ops.layout import over_voxels, voxel_axes


def global_average(x: Tensor) -> Tensor:
    """[B, ..., C] -> [B, C]."""
    return _voxel_sum(x) / prod(x.shape[1:-1])


def gate(x: Tensor, weights: Tensor) -> Tensor:
    """Weights each sample's channels by `weights`, [B, C]."""
    return x * over_voxels(weights.to(x.dtype), x)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the mean square over the voxels, each [B, C]."""
    total, total_square = _Totals.apply(x) if torch.is_grad_enabled() else _sums(x, x)
    voxels = prod(x.shape[1:-1])
    return total / voxels, total_square / voxels


def scale_shift(x: Tensor, scale: Tensor, shift: Tensor, *, relu: bool) -> Tensor:
    """x * scale + shift for a scale and a shift of [B, C], then perhaps a ReLU."""
    return (_ScaleShift.apply if torch.is_grad_enabled() else _affine)(x, scale, shift, relu)


def _voxel_sum(x: Tensor) -> Tensor:
    if form_for(x) == "cpu":
        x = x.sum(1, keepdim=True, dtype=precise_dtype(x))  # adding whole slices fills the vector registers
    return x.sum(voxel_axes(x), dtype=precise_dtype(x))


def _uses_kernels(x: Tensor) -> bool:
    # The compiler fuses these passes with their neighbours, which a kernel of ours would prevent.
    return form_for(x) == "triton" and not torch.compiler.is_compiling()


def _sums(x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    if _uses_kernels(x):
        return torch.ops.nnunet_gmln.channel_sums(x, other).unbind()
    return _voxel_sum(x), _voxel_sum(x.to(precise_dtype(x)) * other)


def _affine(x: Tensor, scale: Tensor, shift: Tensor, relu: bool) -> Tensor:
    if _uses_kernels(x):
        return torch.ops.nnunet_gmln.channel_affine(x, scale, shift, relu)
    y = torch.addcmul(over_voxels(shift, x), x, over_voxels(scale, x)).to(x.dtype)
    return y.relu_() if relu else y


class _Totals(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x)
        return _sums(x, x)

    @staticmethod
    def backward(ctx: Any, of_total: Tensor, of_total_square: Tensor) -> Tensor:
        return _affine(ctx.saved_tensors[0], 2 * of_total_square, of_total, False)


class _ScaleShift(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, relu: bool) -> Tensor:
        y = _affine(x, scale, shift, relu)
        ctx.save_for_backward(x, scale, y if relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, scale, rectified = ctx.saved_tensors
        if rectified is not None:
            gradient = torch.ops.aten.threshold_backward(gradient, rectified, 0)
        of_shift, of_scale = _sums(gradient, x)
        return _affine(gradient, scale, torch.zeros_like(scale), False), of_scale, of_shift, None
