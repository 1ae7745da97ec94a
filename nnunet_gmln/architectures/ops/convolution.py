"""Convolutions on [B, D, H, W, C]. Kernels keep PyTorch's [out, in, k, k, k] and their own precision."""

from math import prod
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_gmln.architectures.ops.folding import fold_convolution, merge_groups, packed_padding
from nnunet_gmln.architectures.ops.forms import (
    VECTOR_WIDTH,
    form_for,
    fuses_by_hand,
    uses_cpu_kernels,
    uses_onednn,
)
from nnunet_gmln.architectures.ops.layout import (
    COLUMN,
    OCTANT,
    VOXEL,
    Block,
    channels_first,
    channels_last,
    pack,
    unpack,
)
from nnunet_gmln.architectures.ops.memory import slabs
from nnunet_gmln.architectures.ops.weight_cache import once_per_weights
from nnunet_gmln.architectures.ops.winograd import repays_winograd, winograd_conv

Sides = int | tuple[int, ...]
Activation = Literal["none", "relu", "leaky_relu"]

_FEW_CHANNELS = 4
_SLOPES_BELOW_ZERO = {"relu": 0.0, "leaky_relu": 0.01}


@once_per_weights
def as_kernel(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype, memory_format=torch.channels_last_3d, copy=True)


@once_per_weights
def as_bias(bias: Tensor | None, dtype: torch.dtype, phases: int = 1, groups: int = 1) -> Tensor | None:
    if bias is None:
        return None
    return (bias.view(groups, 1, -1).expand(-1, phases, -1) if phases > 1 else bias).to(dtype).flatten()


def bias_dtype(x: Tensor, otherwise: torch.dtype | None = None) -> torch.dtype:
    """Rounding a bias shifts every voxel alike, and so moves a mask's border. oneDNN does not need it."""
    return torch.float32 if uses_onednn(x) else otherwise or x.dtype


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sides = 1,
    padding: Sides | None = None,
    groups: int = 1,
    activation: Activation = "none",
) -> Tensor:
    """A plain convolution, by default zero-padded by half its kernel, and perhaps an activation."""
    padding = weight.shape[-1] // 2 if padding is None else padding
    padding, stride = ((side,) * 3 if isinstance(side, int) else side for side in (padding, stride))
    is_plain = uses_onednn(x) and x.itemsize > 2 and (*stride, groups) == (1, 1, 1, 1)
    if is_plain and repays_winograd(x, weight, padding[0]):
        return activate_(channels_first(winograd_conv(x, weight, bias, padding)), activation)
    if bias is not None and activation != "none" and fuses_by_hand(x):  # ATen takes a pass for each
        from nnunet_gmln.architectures.ops.kernels.activation import Activate

        y = conv(x, weight, stride=stride, padding=padding, groups=groups)
        return Activate.apply(y.contiguous(), bias, _SLOPES_BELOW_ZERO[activation])
    dtype = torch.float32 if trips_onednn(x, weight) else x.dtype
    kernel, bias = as_kernel(weight, dtype), as_bias(bias, bias_dtype(x, dtype))
    volume = channels_first(x.to(dtype).contiguous())
    if uses_onednn(x):
        y = torch.mkldnn_convolution(volume, kernel, bias, padding, stride, (1, 1, 1), groups)
    else:
        # It means nothing to one tap, but keeps a single thread from taking a slow kernel in place of oneDNN's.
        dilation = 2 if uses_cpu_kernels(x) and prod(weight.shape[2:]) == 1 else 1
        y = F.conv3d(volume, kernel, bias, stride, padding, dilation, groups)
    return activate_(y, activation).to(x.dtype)


def activate_(y: Tensor, activation: Activation) -> Tensor:
    """A convolution's [B, C, D, H, W] -> [B, D, H, W, C].

    The view comes last, since autograd copies one that is changed in place. oneDNN's fused ReLU turns NaN into 0.
    """
    if activation != "none":
        y = y.relu_() if activation == "relu" else F.leaky_relu_(y, _SLOPES_BELOW_ZERO[activation])
    return channels_last(y)


def trips_onednn(x: Tensor, weight: Tensor) -> bool:
    """In half precision, its gradient for a kernel that is larger than the grid is garbage."""
    is_larger = any(taps > side for taps, side in zip(weight.shape[2:], x.shape[1:4], strict=True))
    return is_larger and x.is_cpu and x.dtype.itemsize == 2 and torch.is_grad_enabled()


def narrow_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: int = 1) -> Tensor:
    """`conv` for few channels on many voxels, computed for a block of voxels at a time.

    `x` may come packed as octants, [B, D, H, W, 8, C]. The output's sides must be even.
    """
    if form_for(x) == "triton" and x.ndim == 5 and stride == 1:
        from nnunet_gmln.architectures.ops.kernels import narrow

        if narrow.fits(weight):
            y = narrow.NarrowConv.apply(x, weight)
            return y if bias is None else y + as_bias(bias, x.dtype)
    if form_for(x) == "cpu":
        x, input_block, output_block = unpack(x), VOXEL, COLUMN
        if len(weight) > _FEW_CHANNELS or stride > 1:  # enough outputs to fill the vector registers
            return conv(x, weight, bias, stride=stride)
        if len(weight) < _FEW_CHANNELS and weight.shape[-1] == 3 and uses_onednn(x) and x.itemsize > 2:
            return _conv_by_rows(x, weight, bias)
    else:
        x, input_block = (x if x.ndim == 6 else pack(x)).flatten(-2), OCTANT
        output_block = OCTANT if stride == 1 else VOXEL
    y = blocked_conv(x, weight, bias, input_block, output_block, stride=stride)
    return unpack(y.unflatten(-1, (prod(output_block), -1)), output_block)


def _conv_by_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each of a 3^3 kernel's nine rows gives outputs of its own, which are then shifted and added.

    That takes half the arithmetic of a block. In half precision, rounding the parts would cost too many digits.
    """
    batch, depth, height, width, _ = x.shape
    line = (x.new_zeros(len(weight)) if bias is None else bias).repeat(width, 1)
    rows, y = _rows_as_outputs(weight), line.repeat(batch, depth + 2, height, 1, 1)
    for slab in slabs(x):
        above, level, below = conv(x[slab], rows, padding=(0, 0, 1))[..., : 9 * len(weight)].chunk(3, -1)
        level[:, :, 1:].add_(above[:, :, :-1])
        level[:, :, :-1].add_(below[:, :, 1:])
        for tap, part in enumerate(level.chunk(3, -1)):
            y.narrow(1, 2 - tap, depth)[slab].add_(part)
    return y[:, 1:-1]


@once_per_weights
def _rows_as_outputs(weight: Tensor) -> Tensor:
    """Padded to whole vector registers, since oneDNN is slow with the rest of one."""
    rows = weight.permute(3, 2, 0, 1, 4).flatten(0, 2)
    return F.pad(rows, (0, 0, 0, 0, 0, -len(rows) % VECTOR_WIDTH))[:, :, None, None]


def blocked_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_block: Block,
    output_block: Block,
    *,
    stride: int = 1,
    groups: int = 1,
    activation: Activation = "none",
) -> Tensor:
    """`conv` between grids of blocks, whose channels are ordered as (group, voxel in the block, channel)."""
    strides = tuple(stride * o // i for i, o in zip(input_block, output_block, strict=True))
    depth, height, width = (side // step for side, step in zip(x.shape[1:4], strides, strict=True))
    together = _groups_together(groups, weight.shape[1], output_block)
    y = conv(
        x,
        merge_groups(fold_convolution(weight, stride, input_block, output_block, groups), groups, together),
        as_bias(bias, bias_dtype(x), prod(output_block), groups),
        stride=strides,
        padding=tuple(packed_padding(weight.shape[-1], i) for i in input_block),
        groups=groups // together,
        activation=activation,
    )
    return y[:, :depth, :height, :width]


def _groups_together(groups: int, inputs: int, output_block: Block) -> int:
    """No library likes tiny groups. Those of single voxels are merged until they fill a vector."""
    if inputs > 1 and output_block != VOXEL:
        return 1
    filling = max(1, VECTOR_WIDTH // inputs)
    return filling if inputs > 1 and groups % filling == 0 else groups
