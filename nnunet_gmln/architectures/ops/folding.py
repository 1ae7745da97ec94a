"""Rewrites a kernel so that it does the same work on packed voxels.

Along one axis, a *table* [output phase, input phase, packed tap, original tap] says how much of each
original tap goes into each packed one. Kernels are [out, in, k, k, k].
"""

from typing import Literal

import torch
from torch import Tensor

from nnunet_gmln.architectures.ops.layout import Block
from nnunet_gmln.architectures.ops.weight_cache import once_per_shapes, once_per_weights

Doubling = Literal["transposed", "interpolated"]


def packed_padding(kernel_size: int, input_phases: int) -> int:
    return -(-(kernel_size // 2) // input_phases)


@once_per_weights
def fold_convolution(
    weight: Tensor, stride: int, input_block: Block, output_block: Block, groups: int
) -> Tensor:
    """The kernel of a convolution that reads and writes channels ordered as (group, phase, channel)."""
    size = weight.shape[-1]
    tables = _convolution_tables(size, stride, input_block, output_block, weight.device, weight.dtype)
    return _fold(weight, tables, groups)


@once_per_weights
def fold_doubling(weight: Tensor, kind: Doubling) -> Tensor:
    """The 3^3 kernel whose 8 output phases are a stride-2 transposed convolution (k <= 5), or a
    3^3 convolution of the trilinearly doubled input."""
    return _fold(weight, _doubling_tables(weight.shape[-1], kind, weight.device, weight.dtype), 1)


@once_per_weights
def merge_groups(weight: Tensor, groups: int, together: int) -> Tensor:
    """The block-diagonal kernel of the same convolution in `groups // together` groups."""
    if together == 1:
        return weight
    by_group = weight.reshape(groups // together, together, len(weight) // groups, 1, -1)
    diagonal = identity(together, weight.device, weight.dtype)[:, None, :, None]
    return (by_group * diagonal).view(len(weight), -1, *weight.shape[2:])


@once_per_shapes
def identity(side: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.eye(side, device=device, dtype=dtype)


@once_per_shapes
def _convolution_tables(
    size: int, stride: int, input_block: Block, output_block: Block, device: torch.device, dtype: torch.dtype
) -> Tensor:
    tables = []
    for inputs, outputs in zip(input_block, output_block, strict=True):
        padding = packed_padding(size, inputs)
        taps = padding + (stride * (outputs - 1) + size // 2) // inputs + 1
        output_phase, input_phase, packed_tap, tap = _indices(device, outputs, inputs, taps, size)
        tables.append(
            inputs * (packed_tap - padding) + input_phase == stride * output_phase + tap - size // 2
        )
    return _over_three_axes(tables, dtype)


@once_per_shapes
def _doubling_tables(size: int, kind: Doubling, device: torch.device, dtype: torch.dtype) -> Tensor:
    phase, _, packed_tap, tap = _indices(device, 2, 1, 3, size)
    source, offset = packed_tap - 1, tap - size // 2
    if kind == "transposed":
        table = phase == 2 * source + offset
    else:
        table = (1 - ((phase + offset + 0.5) / 2 - 0.5 - source).abs()).clamp(min=0)
    return _over_three_axes([table] * 3, dtype)


def _indices(device: torch.device, *sizes: int) -> tuple[Tensor, ...]:
    return torch.meshgrid(*(torch.arange(size, device=device) for size in sizes), indexing="ij")


def _over_three_axes(tables: list[Tensor], dtype: torch.dtype) -> Tensor:
    """[original taps, output phases, input phases, and the packed taps of each axis]."""
    joint = torch.einsum("adrx,besy,cftz->xyzabcdefrst", *(table.to(dtype) for table in tables))
    return joint.flatten(6, 8).flatten(3, 5).flatten(0, 2).contiguous()


def _fold(weight: Tensor, tables: Tensor, groups: int) -> Tensor:
    folded = weight.reshape(-1, len(tables)) @ tables.flatten(1)
    by_phase = folded.view(groups, -1, weight.shape[1], *tables.shape[1:]).permute(0, 3, 1, 4, 2, 5, 6, 7)
    return by_phase.reshape(len(weight) * tables.shape[1], -1, *tables.shape[3:])
