"""Upsampling of [B, D, H, W, C], alone and merged with the convolution that follows it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_gmln.architectures.ops.convolution import Activation, as_bias, bias_dtype, conv
from nnunet_gmln.architectures.ops.folding import fold_doubling
from nnunet_gmln.architectures.ops.forms import uses_cpu_kernels
from nnunet_gmln.architectures.ops.interpolation import interpolate
from nnunet_gmln.architectures.ops.layout import channels_first, channels_last
from nnunet_gmln.architectures.ops.mixing import pointwise
from nnunet_gmln.architectures.ops.weight_cache import once_per_weights


def upsample_nearest(x: Tensor, factor: int) -> Tensor:
    if uses_cpu_kernels(x):
        return channels_last(F.interpolate(channels_first(x), scale_factor=factor))
    batch, depth, height, width, channels = x.shape
    copies = x[:, :, None, :, None, :, None].expand(-1, -1, factor, -1, factor, -1, factor, -1)
    return copies.reshape(batch, depth * factor, height * factor, width * factor, channels)


def upsample(x: Tensor, factor: int, size: Sequence[int] | None = None) -> Tensor:
    """Trilinear upsampling, cropped at the far ends to `size`."""
    batch, depth, height, width, channels = x.shape
    size = size or [side * factor for side in x.shape[1:4]]
    x = interpolate(x.reshape(-1, width, 1, 1, channels), factor, size[2])
    x = interpolate(x.view(batch * depth, height, 1, 1, -1), factor, size[1])
    return interpolate(x.view(batch, depth, 1, 1, -1), factor, size[0]).view(batch, *size, channels)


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
    """A transposed convolution that doubles each side, packed. `weight` is [out, in, k, k, k], k <= 5."""
    y = conv(x, fold_doubling(weight, "transposed"), as_bias(bias, bias_dtype(x), 8), activation=activation)
    return y.unflatten(-1, (8, -1))


@once_per_weights
def _taps_as_outputs(weight: Tensor) -> Tensor:
    return weight.permute(4, 3, 2, 0, 1).flatten(0, 3)
