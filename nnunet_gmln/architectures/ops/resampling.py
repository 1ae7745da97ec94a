"""Upsampling of [B, D, H, W, C], alone and merged with the convolution that follows it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_gmln.architectures.ops.convolution import as_bias, conv
from nnunet_gmln.architectures.ops.folding import fold_doubling
from nnunet_gmln.architectures.ops.forms import form_for
from nnunet_gmln.architectures.ops.layout import channels_first, channels_last
from nnunet_gmln.architectures.ops.mixing import pointwise
from nnunet_gmln.architectures.ops.weight_cache import once_per_weights


def upsample_nearest(x: Tensor, factor: int) -> Tensor:
    batch, depth, height, width, channels = x.shape
    copies = x[:, :, None, :, None, :, None].expand(-1, -1, factor, -1, factor, -1, factor, -1)
    return copies.reshape(batch, depth * factor, height * factor, width * factor, channels)


def upsample(x: Tensor, factor: int, size: Sequence[int] | None = None) -> Tensor:
    """Trilinear upsampling, cropped at the far ends to `size`. On a GPU it is three matrix products."""
    batch, depth, height, width, channels = x.shape
    size = size or [side * factor for side in x.shape[1:4]]
    if form_for(x) == "cpu" and not torch.is_grad_enabled():
        resized = channels_last(F.interpolate(channels_first(x), scale_factor=factor, mode="trilinear"))
        return resized[:, : size[0], : size[1], : size[2]]
    along_depth, along_height, along_width = (
        _interpolation(side, factor, x.device, x.dtype)[:kept]
        for side, kept in zip(x.shape[1:4], size, strict=True)
    )
    x = _along(along_depth, x.reshape(batch, depth, -1))
    x = _along(along_height, x.reshape(-1, height, width * channels))
    return _along(along_width, x.reshape(-1, width, channels)).view(batch, *size, channels)


def upsample_then_conv(x: Tensor, weight: Tensor, factor: int) -> Tensor:
    """conv(upsample(x)) for a 3^3 kernel. The 27 taps mix the channels before there are many voxels."""
    batch, depth, height, width, _ = x.shape
    outputs = weight.shape[0]
    along_depth, along_height, along_width = (
        _shifted_interpolations(side, factor, x.device, x.dtype) for side in x.shape[1:4]
    )
    y = _along(along_width, pointwise(x, _taps_as_outputs(weight)).view(-1, 3 * width, 9 * outputs))
    y = y.view(-1, height, factor * width, 3, 3 * outputs).transpose(2, 3)
    y = _along(along_height, y.reshape(batch * depth, 3 * height, -1))
    y = y.view(batch, depth, -1, 3, outputs).transpose(2, 3)
    y = _along(along_depth, y.reshape(batch, 3 * depth, -1))
    return y.view(batch, factor * depth, factor * height, factor * width, outputs)


def double_then_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A replicate-padded 3^3 convolution of upsample(x, 2), packed: [B, D, H, W, 8, out]."""
    for axis in (1, 2, 3):
        x = torch.cat([x.narrow(axis, 0, 1), x, x.narrow(axis, -1, 1)], axis)
    y = conv(x, fold_doubling(weight, "interpolated"), as_bias(bias, x.dtype, 8), padding=0)
    return y.unflatten(-1, (8, -1))


def transposed_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A transposed convolution that doubles each side, packed. `weight` is [out, in, k, k, k], k <= 5."""
    return conv(x, fold_doubling(weight, "transposed"), as_bias(bias, x.dtype, 8)).unflatten(-1, (8, -1))


def _along(matrix: Tensor, x: Tensor) -> Tensor:
    # `matmul` would transpose and copy x to make one large product of it.
    return torch.bmm(matrix.expand(x.shape[0], -1, -1), x)


@once_per_weights
def _taps_as_outputs(weight: Tensor) -> Tensor:
    return weight.permute(4, 3, 2, 0, 1).flatten(0, 3)


@once_per_weights
def _interpolation(side: int, factor: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[factor * side, side]. With factors that are powers of two, every entry is exact in half precision."""
    positions = ((torch.arange(side * factor, device=device) + 0.5) / factor - 0.5).clamp(0, side - 1)
    return (1 - (positions[:, None] - torch.arange(side, device=device)).abs()).clamp(min=0).to(dtype)


@once_per_weights
def _shifted_interpolations(side: int, factor: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[factor * side, 3 * side]: interpolates three taps, shifts them by -1, 0 and 1, and adds them."""
    padded = F.pad(_interpolation(side, factor, device, dtype), (0, 0, 1, 1))
    return torch.stack([padded[tap : tap + side * factor] for tap in range(3)], -1).flatten(1)
