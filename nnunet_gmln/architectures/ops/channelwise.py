"""Per-channel sums and affine maps on [B, ..., C], the passes that norms and gates are made of.

Sums and coefficients are in single precision, but no single-precision copy of a volume is ever made.
"""

from math import gcd, prod
from typing import Any

import torch
from torch import Tensor

from nnunet_gmln.architectures.ops.forms import is_traced, precise_dtype, uses_cpu_kernels
from nnunet_gmln.architectures.ops.layout import over_voxels
from nnunet_gmln.architectures.ops.memory import new_like

_ROW = 512
_SLAB = 2048  # rows that stay in the cache, and that ATen adds one by one before its sums drift


def global_average(x: Tensor) -> Tensor:
    """[B, ..., C] -> [B, C]."""
    return _Average.apply(x)


def gate(x: Tensor, weights: Tensor) -> Tensor:
    """Weights each sample's channels by `weights`, [B, C]."""
    if not uses_cpu_kernels(x):
        return x * over_voxels(weights.to(x.dtype), x)
    rows = _in_rows(x)
    return (rows * _along_rows(weights.to(x.dtype), rows)[:, None]).view(x.shape)


def add_(total: Tensor, x: Tensor) -> Tensor:
    """total + x, which may overwrite `total`."""
    if not torch.is_grad_enabled():
        return total.add_(x)
    return _AddInPlace.apply(total, x) if uses_cpu_kernels(x) else total + x


def interleave(first: Tensor, second: Tensor) -> Tensor:
    """Two of [..., C] -> [..., 2 C], whose channels alternate."""
    if uses_cpu_kernels(first):  # both ways are faster than stacking
        if first.dtype == torch.float32:
            return torch.view_as_real(torch.complex(first.contiguous(), second)).flatten(-2)
        if first.dtype == torch.bfloat16 and not torch.is_grad_enabled():  # bf16 is the upper half of fp32
            return (
                second.float().view(torch.int32).bitwise_or_(first.view(torch.uint16).int()).view(first.dtype)
            )
    return torch.stack([first, second], -1).flatten(-2)


def sums(x: Tensor, other: Tensor) -> Tensor:
    """[2, B, C]: the sums over the voxels of x and of x * other. Not differentiable."""
    dtype = precise_dtype(x)
    if uses_cpu_kernels(x):
        return _sums_by_batch_norm(_in_rows(x), _in_rows(other), x.shape[-1])
    if is_traced():
        products = (x.to(dtype) * other).flatten(1, -2).sum(1)
    elif other is x:
        products = torch.linalg.vector_norm(x.flatten(1, -2), dim=1, dtype=dtype).square()
    else:
        products = (x * other).flatten(1, -2).sum(1, dtype=dtype)
    return torch.stack([x.flatten(1, -2).sum(1, dtype=dtype), products])


def affine(x: Tensor, scale: Tensor, shift: Tensor, *, relu: bool = False, reuses_x: bool = False) -> Tensor:
    """x * scale + shift for a scale and a shift of [B, C], and perhaps a ReLU. Not differentiable."""
    if uses_cpu_kernels(x):
        rows = _in_rows(x)
        return _affine_by_slab(rows, scale, shift, relu, rows if reuses_x else new_like(rows)).view(x.shape)
    operands = over_voxels(shift, x), x, over_voxels(scale, x)
    y = (
        torch.addcmul(*operands).to(x.dtype)
        if is_traced()
        else torch.addcmul(*operands, out=x.new_empty(x.shape))
    )
    return y.relu_() if relu else y


def affine_of_two(
    x: Tensor, scale: Tensor, shift: Tensor, other: Tensor, other_scale: Tensor, *, reuses_other: bool
) -> Tensor:
    """x * scale + shift + other * other_scale, for coefficients of [B, C]. Not differentiable."""
    if not uses_cpu_kernels(x):
        return affine(x, scale, shift).addcmul_(other, over_voxels(other_scale, x))
    y, rows = other if reuses_other else new_like(x), _in_rows(x)
    coefficients = (_along_rows(c, rows) for c in (scale, shift, other_scale.to(x.dtype)))
    for *volumes, weight, bias, other_weight in zip(
        rows, _in_rows(other), _in_rows(y), *coefficients, strict=True
    ):
        for slab, other_slab, out in zip(*(volume.split(_SLAB) for volume in volumes), strict=True):
            torch.addcmul(
                _affine_of_slab(slab, weight, bias, torch.empty_like(slab)), other_slab, other_weight, out=out
            )
    return y


def _in_rows(x: Tensor) -> Tensor:
    """[B, rows, voxels * C]. Several voxels a row fill the vector registers."""
    voxels, channels = prod(x.shape[1:-1]), x.shape[-1]
    return x.contiguous().view(len(x), -1, channels * gcd(voxels, 1 << ((_ROW - 1) // channels).bit_length()))


def _along_rows(per_channel: Tensor, rows: Tensor) -> Tensor:
    return per_channel[:, None].expand(-1, rows.shape[-1] // per_channel.shape[-1], -1).flatten(1)


def _sums_by_batch_norm(x: Tensor, other: Tensor, channels: int) -> Tensor:
    """With mean 0 and deviation 1, the gradients of a batch norm's bias and weight are these sums, in one pass."""
    one = x.new_ones(x.shape[-1], dtype=precise_dtype(x))
    zero, by_slab = torch.zeros_like(one), []
    for sample, other_sample in zip(x, other, strict=True):
        for slab, other_slab in zip(sample.split(_SLAB), other_sample.split(_SLAB), strict=True):
            _, products, totals = torch.ops.aten.native_batch_norm_backward(
                slab, other_slab, one, None, None, zero, one, True, 0.0, [False, True, True]
            )
            by_slab += [totals, products]
    return (
        torch.stack(by_slab).view(len(x), -1, 2, len(one) // channels, channels).sum((1, 3)).transpose(0, 1)
    )


def _affine_by_slab(x: Tensor, scale: Tensor, shift: Tensor, relu: bool, y: Tensor) -> Tensor:
    for sample, weight, bias, result in zip(x, _along_rows(scale, x), _along_rows(shift, x), y, strict=True):
        for slab, out in zip(sample.split(_SLAB), result.split(_SLAB), strict=True):
            _affine_of_slab(slab, weight, bias, out)
            if relu:
                out.relu_()
    return y


def _affine_of_slab(slab: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> Tensor:
    if slab.dtype == weight.dtype:
        return torch.addcmul(bias, slab, weight, out=out)
    # As a batch norm, since `addcmul` would copy a half-precision volume, or need the coefficients rounded.
    zero, one, unused = torch.zeros_like(weight), torch.ones_like(weight), weight.new_empty(0)
    return torch.native_batch_norm(slab, weight, bias, zero, one, False, 0.0, 0.0, out=(out, unused, unused))[
        0
    ]


class _AddInPlace(torch.autograd.Function):
    """Autograd would copy the gradient of a view that it saw being changed."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, x: Tensor) -> Tensor:
        return total.detach().add_(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


class _Average(torch.autograd.Function):
    """Autograd's own gradient would be a volume in memory; this one is a broadcast."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = x.shape, x.dtype
        total = sums(x, x)[0] if uses_cpu_kernels(x) else x.flatten(1, -2).sum(1, dtype=precise_dtype(x))
        return total / prod(x.shape[1:-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        batch, *sides, channels = ctx.shape
        of_voxel = (gradient / prod(sides)).to(ctx.dtype).view(batch, *(1,) * len(sides), channels)
        if uses_cpu_kernels(gradient):  # a whole line of voxels fills the vector registers
            of_voxel = of_voxel.repeat(*(1,) * len(sides), sides[-1], 1)
        return of_voxel.expand(ctx.shape)
