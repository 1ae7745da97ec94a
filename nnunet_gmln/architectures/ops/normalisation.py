"""Norms on [B, ..., C]. Group and batch norms are one function: sums, a few coefficients, an affine map."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_gmln.architectures.ops.channelwise import affine, affine_of_two, gate, global_average, sums
from nnunet_gmln.architectures.ops.convolution import as_bias, bias_dtype
from nnunet_gmln.architectures.ops.forms import fuses_by_hand, is_traced, precise_dtype, uses_cpu_kernels
from nnunet_gmln.architectures.ops.layout import channels_first, channels_last
from nnunet_gmln.architectures.ops.memory import new_like

BatchNorm = nn.BatchNorm3d | nn.SyncBatchNorm

_SMALL_GRID = 16**3


def group_norm_(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, *, relu: bool) -> Tensor:
    """It may overwrite x if no gradient is wanted.

    PyTorch's own serves small grids only: on large ones it drifts on a CPU, and leaves most of a GPU idle.
    """
    if prod(x.shape[1:-1]) > _SMALL_GRID or fuses_by_hand(x) or is_traced():
        return _normalise(x, weight, bias, groups, eps, relu, reuses_x=not torch.is_grad_enabled())[0]
    dtype = weight.dtype if x.is_cpu else x.dtype  # CUDA's takes no mixed types
    y = torch.group_norm(channels_first(x), groups, as_bias(weight, dtype), as_bias(bias, dtype), eps)
    return channels_last(y.relu_() if relu else y).contiguous()


def norm_between_gates_(
    x: Tensor, first_gate: Tensor, norm: nn.GroupNorm, second_gate: Callable[[Tensor], Tensor]
) -> Tensor:
    """Gates are [B, C]. The second is a function of the `global_average` after the norm, which has no ReLU.

    All three are affine maps whose coefficients follow from the sums of x, so a prediction applies them as one.
    """
    if torch.is_grad_enabled() or not uses_cpu_kernels(x):
        x = norm(gate(x, first_gate))
        return gate(x, second_gate(global_average(x)))
    moments = sums(x, x) / prod(x.shape[1:-1])
    of_gated = moments * torch.stack([first_gate, first_gate.square()])
    scale, shift = lines_of(of_gated, norm)
    scale = scale * first_gate
    weights = second_gate(torch.addcmul(shift, moments[0], scale))
    return affine(x, scale * weights, shift * weights, reuses_x=True)


def lines_of(moments: Tensor, norm: nn.GroupNorm) -> tuple[Tensor, Tensor]:
    """The norm's [B, C] scale and shift for a volume with these [2, B, C] means of x and x^2."""
    scale, shift, *_ = _coefficients(
        moments.unflatten(-1, (norm.num_groups, -1)), norm.weight, norm.bias, norm.eps
    )
    return scale.flatten(1), shift.flatten(1)


def group_norm_and_average(
    x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, *, relu: bool
) -> tuple[Tensor, Tensor]:
    """Also the `global_average` of x, which the norm knows anyway."""
    return _normalise(x, weight, bias, groups, eps, relu)[:2]


def fold_batch_norm(weight: Tensor, bias: Tensor, norm: BatchNorm) -> tuple[Tensor, Tensor]:
    """The kernel and bias of a convolution followed by a batch norm in evaluation mode."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return weight * scale[:, None, None, None, None], (bias - norm.running_mean) * scale + norm.bias


def batch_norm(x: Tensor, norm: BatchNorm, *, relu: bool = False) -> Tensor:
    """In training mode. Keeps PyTorch's running statistics; a SyncBatchNorm pools its ranks on any backend."""
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None and norm.momentum is not None
    voxels, channels = x.reshape(-1, x.shape[-1]), x.shape[-1]
    share = _share_of_ranks(voxels) if isinstance(norm, nn.SyncBatchNorm) else None
    count = len(voxels) if share is None else len(voxels) / share
    y, mean, variance = _normalise(voxels[None], norm.weight, norm.bias, channels, norm.eps, relu, share)
    with torch.no_grad():
        norm.running_mean.lerp_(mean.flatten(), norm.momentum)
        norm.running_var.lerp_(variance.flatten() * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked.add_(1)
    return y.view(x.shape)


def batch_renorm(
    x: Tensor, weight: Tensor, bias: Tensor, running: Tensor, momentum: Tensor, eps: float, *, relu: bool
) -> Tensor:
    """Moves `running`, the [2, C] means of x and x^2, towards the batch's on all ranks, and normalises by them.

    The gradient is that of a batch norm whose weight and bias are corrected to give this result (Ioffe, 2017).
    """
    voxels = x.reshape(1, -1, x.shape[-1])
    channels, share = x.shape[-1], _share_of_ranks(voxels[0])
    with torch.no_grad():
        moments = _grouped_sums(voxels, voxels, channels, share).view(2, -1) / voxels.shape[1]
        running.lerp_(moments, momentum)
        (mean, deviation), (usual_mean, usual_deviation) = (_standard(m, eps) for m in (moments, running))
        ratio, offset = deviation / usual_deviation, (mean - usual_mean) / usual_deviation
    y = _normalise(voxels, weight * ratio, bias.addcmul(weight, offset), channels, eps, relu, share)[0]
    return y.view(x.shape)


def norm_by_moments_(
    x: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, eps: float, *, relu: bool
) -> Tensor:
    """`batch_renorm` in evaluation mode. It may overwrite x if no gradient is wanted."""
    mean, deviation = _standard(moments, eps)
    scale = weight / deviation
    shift = bias - mean * scale
    if not torch.is_grad_enabled():
        return affine(x, scale.expand(len(x), -1), shift.expand(len(x), -1), relu=relu, reuses_x=True)
    y = shift.addcmul(x, scale).to(x.dtype)
    return y.relu() if relu else y


def _standard(moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    mean, mean_square = moments
    return mean, (mean_square.addcmul(mean, mean, value=-1).clamp(min=0) + eps).sqrt()


def layer_norm(x: Tensor, norm: nn.LayerNorm) -> Tensor:
    if (
        x.is_cpu and torch.is_grad_enabled()
    ):  # in half precision, ATen adds up the parameters' gradients in half too
        return F.layer_norm(
            x.to(norm.weight.dtype), norm.normalized_shape, norm.weight, norm.bias, norm.eps
        ).to(x.dtype)
    weight, bias = (as_bias(parameter, bias_dtype(x)) for parameter in (norm.weight, norm.bias))
    return F.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


def _normalise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    eps: float,
    relu: bool,
    share: Tensor | None = None,
    *,
    reuses_x: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each sample's channel means and group variances. `share` is this rank's part of all voxels."""
    if fuses_by_hand(x) and share is None:
        from nnunet_gmln.architectures.ops.kernels.normalisation import Normalise

        return Normalise.apply(x.contiguous(), weight, bias, groups, eps, relu)
    return _Normalise.apply(x, weight, bias, groups, eps, relu, share, reuses_x)


def _share_of_ranks(voxels: Tensor) -> Tensor | None:
    """This rank's part of all ranks' [voxels, C]."""
    if not dist.is_initialized():
        return None
    return len(voxels) / _sum_over_ranks(voxels.new_full((), len(voxels), dtype=precise_dtype(voxels)))


def _sum_over_ranks(x: Tensor) -> Tensor:
    total = x.contiguous()
    dist.all_reduce(total)
    return total


def _grouped_sums(x: Tensor, other: Tensor, groups: int, share: Tensor | None) -> Tensor:
    """[2, B, groups, channels of a group]."""
    totals = sums(x, other)
    return (totals if share is None else _sum_over_ranks(totals) * share).unflatten(-1, (groups, -1))


def _coefficients(moments: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    """Each channel's scale and shift, and each group's mean, variance and precision, from grouped sums per voxel."""
    mean, mean_square = moments.mean(-1, keepdim=True)
    # Rounding can take a constant volume below zero.
    variance = torch.addcmul(mean_square, mean, mean, value=-1).clamp(min=0)
    precision = (variance + eps).rsqrt()
    scale = weight.view(moments.shape[2:]) * precision
    shift = torch.addcmul(bias.view(moments.shape[2:]), mean, scale, value=-1)
    return scale, shift, mean, variance, precision


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        groups: int,
        eps: float,
        relu: bool,
        share: Any,
        reuses_x: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.voxels = prod(x.shape[1:-1])
        moments = _grouped_sums(x, x, groups, share) / ctx.voxels
        scale, shift, mean, variance, precision = _coefficients(moments, weight, bias, eps)
        y = affine(x, scale.flatten(1), shift.flatten(1), relu=relu, reuses_x=reuses_x)
        ctx.save_for_backward(x, y if relu else None, scale, mean, precision, share)
        ctx.mark_non_differentiable(variance)
        return y, moments[0].flatten(1), variance

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, of_average: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        """With z the standardised input and means over a group: dx = s g - mean(s g) - z mean(s g z)."""
        x, rectified, scale, mean, precision, share = ctx.saved_tensors
        if rectified is not None and uses_cpu_kernels(x):
            gradient = torch.ops.aten.threshold_backward(gradient, rectified, 0, grad_input=new_like(x))
        elif rectified is not None:
            gradient = torch.ops.aten.threshold_backward(gradient, rectified, 0)
        of_bias, products = _grouped_sums(gradient, x, mean.shape[1], share)
        of_weight = torch.addcmul(products, of_bias, mean, value=-1) * precision
        both = torch.stack([of_weight, of_bias])
        along_z, offset = (both * scale).mean(-1, keepdim=True) / -ctx.voxels
        slope = along_z * precision
        offset = torch.addcmul(offset, slope, mean, value=-1).add(
            of_average.view_as(scale), alpha=1 / ctx.voxels
        )
        slope, offset, scale = (c.expand_as(scale).flatten(1) for c in (slope, offset, scale))
        of_x = affine_of_two(x, slope, offset, gradient, scale, reuses_other=rectified is not None)
        return of_x, *both.sum(1).flatten(1), None, None, None, None, None
