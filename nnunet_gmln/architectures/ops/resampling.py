"""Upsampling of [B, D, H, W, C], alone and merged with the convolution that follows it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_gmln.architectures.ops.channelwise import add_
from nnunet_gmln.architectures.ops.convolution import (
    Activation,
    activate_,
    as_bias,
    as_kernel,
    bias_dtype,
    conv,
    trips_onednn,
)
from nnunet_gmln.architectures.ops.folding import fold_doubling
from nnunet_gmln.architectures.ops.forms import form_for, uses_cpu_kernels, uses_onednn
from nnunet_gmln.architectures.ops.interpolation import add_interpolated_, interpolate
from nnunet_gmln.architectures.ops.layout import channels_first, channels_last
from nnunet_gmln.architectures.ops.mixing import pointwise
from nnunet_gmln.architectures.ops.weight_cache import once_per_weights


def upsample_nearest(x: Tensor, factor: int) -> Tensor:
    batch, depth, height, width, channels = x.shape
    if uses_cpu_kernels(x) and torch.is_grad_enabled():  # the gradient of `expand` is a slow sum
        return channels_last(F.interpolate(channels_first(x), scale_factor=factor))
    if uses_cpu_kernels(x):  # whole lines are copied faster than single voxels
        lines = channels_last(F.interpolate(channels_first(x), scale_factor=(1, 1, factor)))
        copies = lines[:, :, None, :, None].expand(-1, -1, factor, -1, factor, -1, -1)
    else:
        copies = x[:, :, None, :, None, :, None].expand(-1, -1, factor, -1, factor, -1, factor, -1)
    return copies.reshape(batch, depth * factor, height * factor, width * factor, channels)


def upsample(x: Tensor, factor: int, size: Sequence[int] | None = None) -> Tensor:
    """Trilinear upsampling, cropped at the far ends to `size`."""
    batch, depth, height, width, channels = x.shape
    size = size or [side * factor for side in (depth, height, width)]
    x = interpolate(x.reshape(-1, width, 1, 1, channels), factor, size[2])
    x = interpolate(x.view(batch * depth, height, 1, 1, -1), factor, size[1])
    return interpolate(x.view(batch, depth, 1, 1, -1), factor, size[0]).view(batch, *size, channels)


def add_upsampled_(total: Tensor, x: Tensor, factor: int) -> Tensor:
    """total + upsample(x), which may overwrite `total` if no gradient is wanted."""
    return add_interpolated_(total, x, factor) if uses_cpu_kernels(x) else add_(upsample(x, factor), total)


def upsample_then_conv(x: Tensor, weight: Tensor, factor: int) -> Tensor:
    """conv(upsample(x)) for a 3^3 kernel. The 27 taps mix the channels before there are many voxels."""
    batch, depth, height, width, _ = x.shape
    outputs = weight.shape[0]
    y = interpolate(pointwise(x, _taps_as_outputs(weight)).view(-1, width, 1, 3, 9 * outputs), factor)
    y = interpolate(y.view(batch * depth, height, -1, 3, 3 * outputs), factor)
    y = interpolate(y.view(batch, depth, -1, 3, outputs), factor)
    return y.view(batch, factor * depth, factor * height, factor * width, outputs)


def double_then_conv(x: Tensor, weight: Tensor, bias: Tensor, *, activation: Activation = "none") -> Tensor:
    """A replicate-padded 3^3 convolution of upsample(x, 2), packed: [B, D, H, W, 8, out]."""
    for axis in (1, 2, 3):
        x = torch.cat([x.narrow(axis, 0, 1), x, x.narrow(axis, -1, 1)], axis)
    y = conv(
        x,
        fold_doubling(weight, "interpolated"),
        as_bias(bias, bias_dtype(x), 8),
        padding=0,
        activation=activation,
    )
    return y.unflatten(-1, (8, -1))


def transposed_conv(x: Tensor, weight: Tensor, bias: Tensor, *, activation: Activation = "none") -> Tensor:
    """A transposed convolution that doubles each side, perhaps packed. `weight` is [out, in, k, k, k], k is 3 or 5."""
    if form_for(x) != "cpu" or trips_onednn(x, weight):
        y = conv(
            x, fold_doubling(weight, "transposed"), as_bias(bias, bias_dtype(x), 8), activation=activation
        )
        return y.unflatten(-1, (8, -1))
    operands = (
        channels_first(x.contiguous()),
        as_kernel(_inputs_first(weight), x.dtype),
        as_bias(bias, bias_dtype(x)),
    )
    padding, ones, twos = ([side] * 3 for side in (weight.shape[-1] // 2, 1, 2))
    if uses_onednn(x):
        y = torch.ops.mkldnn._convolution_transpose_pointwise(
            *operands, padding, ones, twos, ones, 1, "none", [], None
        )
    else:
        y = F.conv_transpose3d(*operands, twos, padding, ones)
    return activate_(y, activation)


@once_per_weights
def _inputs_first(weight: Tensor) -> Tensor:
    return weight.transpose(0, 1)


@once_per_weights
def _taps_as_outputs(weight: Tensor) -> Tensor:
    return weight.permute(4, 3, 2, 0, 1).flatten(0, 3)
