"""Norms on [B, ..., C], as per-channel moments followed by one scale and shift."""

from collections.abc import Callable
from math import prod

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_gmln.architectures.ops.channelwise import moments, scale_shift
from nnunet_gmln.architectures.ops.convolution import as_bias
from nnunet_gmln.architectures.ops.forms import form_for


def group_norm(x: Tensor, norm: nn.GroupNorm, *, relu: bool = False) -> Tensor:
    """PyTorch's own is not used: channels-last on a CPU, it adds a million voxels one by one, and drifts."""
    return scale_shift(x, *_group_coefficients(x, norm), relu=relu)


def group_norm_on_demand(x: Tensor, norm: nn.GroupNorm, *, relu: bool = False) -> Callable[[], Tensor]:
    """A function that gives `group_norm`. In inference on a CPU it scales anew each time, and holds no volume."""
    scale, shift = _group_coefficients(x, norm)
    if form_for(x) == "cpu" and not torch.is_grad_enabled():
        return lambda: scale_shift(x, scale, shift, relu=relu)
    normalised = scale_shift(x, scale, shift, relu=relu)
    return lambda: normalised


def _group_coefficients(x: Tensor, norm: nn.GroupNorm) -> tuple[Tensor, Tensor]:
    mean, mean_square = (_group_means(moment, norm.num_groups) for moment in moments(x))
    return _coefficients(mean, _variance(mean, mean_square), norm)


def batch_norm(x: Tensor, norm: nn.BatchNorm3d | nn.SyncBatchNorm, *, relu: bool = False) -> Tensor:
    """Keeps PyTorch's running statistics; a SyncBatchNorm pools its ranks on any backend."""
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None and norm.momentum is not None
    mean, variance = norm.running_mean, norm.running_var
    if norm.training:
        voxels = prod(x.shape[1:-1])
        per_sample = torch.stack([*(pair := moments(x)), torch.ones_like(pair[0])])
        totals = per_sample.sum(1)
        if isinstance(norm, nn.SyncBatchNorm) and dist.is_initialized():
            totals = _SumOverRanks.apply(totals)
        mean, samples = totals[0] / totals[2], totals[2]
        variance = _variance(mean, totals[1] / samples)
        with torch.no_grad():
            count = samples * voxels
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
            norm.num_batches_tracked.add_(1)
    return scale_shift(
        x, *_coefficients(mean.expand(len(x), -1), variance.expand(len(x), -1), norm), relu=relu
    )


def layer_norm(x: Tensor, norm: nn.LayerNorm) -> Tensor:
    weight, bias = as_bias(norm.weight, x.dtype), as_bias(norm.bias, x.dtype)
    return F.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


def _group_means(per_channel: Tensor, groups: int) -> Tensor:
    grouped = per_channel.unflatten(1, (groups, -1))
    return grouped.mean(-1, keepdim=True).expand_as(grouped).flatten(1)


def _variance(mean: Tensor, mean_square: Tensor) -> Tensor:
    return (mean_square - mean.square()).clamp(min=0)  # rounding can take a constant volume below zero


def _coefficients(
    mean: Tensor, variance: Tensor, norm: nn.GroupNorm | nn.BatchNorm3d | nn.SyncBatchNorm
) -> tuple[Tensor, Tensor]:
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return scale, norm.bias - mean * scale


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, gradient)
