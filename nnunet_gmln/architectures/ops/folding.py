"""Rewrites a kernel so that it does the same work on packed voxels.

Along one axis, a *table* [output phase, input phase, packed tap, original tap] says how much of each
original tap goes into each packed one. Kernels are [out, in, k, k, k].
"""

from typing import Literal

import torch
from torch import Tensor

from nnunet_gmln.architectures.ops.layout import Block
from nnunet_gmln.architectures.ops.weight_cache import once_per_weights


def packed_padding(kernel_size: int, input_phases: int) -> int:
    return -(-(kernel_size // 2) // input_phases)


@once_per_weights
def fold_convolution(weight: Tensor, stride: int, input_block: Block, output_block: Block) -> Tensor:
    """The kernel of a convolution that reads and writes blocks of voxels as channels."""
    size = weight.shape[-1]
    tables = []
    for inputs, outputs in zip(input_block, output_block, strict=True):
        padding = packed_padding(size, inputs)
        taps = padding + (stride * (outputs - 1) + size // 2) // inputs + 1
        output_phase, input_phase, packed_tap, tap = _indices(weight, outputs, inputs, taps, size)
        tables.append(
            inputs * (packed_tap - padding) + input_phase == stride * output_phase + tap - size // 2
        )
    return _fold(weight, *tables)


@once_per_weights
def fold_doubling(weight: Tensor, kind: Literal["transposed", "interpolated"]) -> Tensor:
    """The 3^3 kernel whose 8 output phases are a stride-2 transposed convolution (k <= 5), or a
    3^3 convolution of the trilinearly doubled input."""
    size = weight.shape[-1]
    phase, _, packed_tap, tap = _indices(weight, 2, 1, 3, size)
    source, offset = packed_tap - 1, tap - size // 2
    if kind == "transposed":
        table = phase == 2 * source + offset
    else:
        table = (1 - ((phase + offset + 0.5) / 2 - 0.5 - source).abs()).clamp(min=0)
    return _fold(weight, table, table, table)


def _indices(weight: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    return torch.meshgrid(*(torch.arange(size, device=weight.device) for size in sizes), indexing="ij")


def _fold(weight: Tensor, *tables: Tensor) -> Tensor:
    folded = torch.einsum("oixyz,adrx,besy,cftz->abcodefirst", weight, *(t.to(weight.dtype) for t in tables))
    return folded.flatten(4, 7).flatten(0, 3)
