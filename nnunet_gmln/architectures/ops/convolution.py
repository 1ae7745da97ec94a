"""Convolutions on [B, D, H, W, C]. Kernels keep PyTorch's [out, in, k, k, k] and their own precision."""

from math import gcd, prod

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_gmln.architectures.ops.folding import fold_convolution, packed_padding
from nnunet_gmln.architectures.ops.forms import form_for
from nnunet_gmln.architectures.ops.layout import (
    OCTANT,
    VOXEL,
    Block,
    channels_first,
    channels_last,
    pack,
    unpack,
)
from nnunet_gmln.architectures.ops.weight_cache import once_per_weights

_CUDNN_GROUP_WIDTH = 32
_ONEDNN_GROUP_WIDTH = 16
_FEW_CHANNELS = 4


@once_per_weights
def as_kernel(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype).contiguous(memory_format=torch.channels_last_3d)


@once_per_weights
def as_bias(bias: Tensor | None, dtype: torch.dtype, phases: int = 1) -> Tensor | None:
    if bias is None:
        return None
    return (bias.repeat(phases) if phases > 1 else bias).to(dtype)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | tuple[int, ...] = 1,
    padding: int | tuple[int, ...] | None = None,
    groups: int = 1,
) -> Tensor:
    """A plain convolution, by default zero-padded by half its kernel."""
    padding = weight.shape[-1] // 2 if padding is None else padding
    kernel, bias = as_kernel(weight, x.dtype), as_bias(bias, x.dtype)
    x = channels_first(x.contiguous())
    if _is_onednn_inference(x):
        # For a single sample of moderate size, `conv3d` picks a kernel that is several times slower.
        padding, stride = ((side,) * 3 if isinstance(side, int) else side for side in (padding, stride))
        return channels_last(torch.mkldnn_convolution(x, kernel, bias, padding, stride, (1, 1, 1), groups))
    return channels_last(F.conv3d(x, kernel, bias, stride, padding, 1, groups))


def _is_onednn_inference(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not torch.is_inference_mode_enabled():
        return False
    return x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def narrow_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: int = 1) -> Tensor:
    """`conv` for few channels on many voxels, computed for a block of voxels at a time.

    The output's sides must be multiples of 4.
    """
    outputs, inputs, size = weight.shape[:3]
    form = form_for(x)
    if form == "triton" and outputs <= _FEW_CHANNELS < inputs and (size, stride) == (3, 1):
        return _plus(torch.ops.nnunet_gmln.few_output_conv(x, weight), bias)
    if form != "cpu":
        return _blocked_conv(x, weight, bias, stride, OCTANT, OCTANT if stride == 1 else VOXEL)
    if outputs > _FEW_CHANNELS or stride > 1:
        return conv(x, weight, bias, stride=stride)
    # More outputs fill the vector registers. A run along the last axis needs no unpacking.
    return _blocked_conv(x, weight, bias, stride, VOXEL, (1, 1, 4) if inputs <= _FEW_CHANNELS else OCTANT)


def _blocked_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, input_block: Block, output_block: Block
) -> Tensor:
    depth, height, width = (side // (stride * o) for side, o in zip(x.shape[1:4], output_block, strict=True))
    y = conv(
        pack(x, input_block).flatten(-2),
        fold_convolution(weight, stride, input_block, output_block),
        as_bias(bias, x.dtype, prod(output_block)),
        stride=tuple(stride * o // i for i, o in zip(input_block, output_block, strict=True)),
        padding=tuple(packed_padding(weight.shape[-1], i) for i in input_block),
    )
    return unpack(y[:, :depth, :height, :width].unflatten(-1, (prod(output_block), -1)), output_block)


def depthwise_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: int = 1) -> Tensor:
    """A 3^3 convolution of each channel by itself; `weight` is [C, 1, 3, 3, 3]."""
    form, channels = form_for(x), x.shape[-1]
    if form == "triton":
        return _plus(torch.ops.nnunet_gmln.depthwise_conv(x, weight, stride), bias)
    group_width = gcd(channels, _CUDNN_GROUP_WIDTH)
    if form == "cpu":  # oneDNN's own depthwise convolution is fast, but only forwards
        group_width = gcd(channels, _ONEDNN_GROUP_WIDTH) if torch.is_grad_enabled() else 1
    return conv(x, _block_diagonal(weight, group_width), bias, stride=stride, groups=channels // group_width)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.to(x.dtype)


@once_per_weights
def _block_diagonal(weight: Tensor, group_width: int) -> Tensor:
    if group_width == 1:
        return weight
    diagonal = torch.eye(group_width, device=weight.device, dtype=weight.dtype)
    return weight * diagonal.repeat(weight.shape[0] // group_width, 1)[..., None, None, None]
