"""Lanes beside the ReLU of their norm, which is made again wherever it is read and never stored.

A volume's channels are (lane, voxel of an octant, 4). The mixing reads it as [voxels, lanes * 4].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_gmln.architectures.ops.kernels.normalisation import (
    coefficients,
    gradient_coefficients,
    load_pair,
    partial_sums,
)
from nnunet_gmln.architectures.ops.kernels.tiles import (
    load_as_stored,
    load_row,
    load_tile,
    sample_of,
    store_tile,
    tile_channels,
    tile_grid,
    tile_shape,
    tile_voxels,
    voxels_of,
)

OUTPUTS = tl.constexpr(16)
_LANE_WIDTH = 32
_VOXELS, _PARTS = 128, 512


@triton.jit
def lane_addresses(voxels, count, width, COLUMNS: tl.constexpr):
    """A tile's offsets in a sample and which of them exist, and the channels of an octant's first voxel."""
    columns = tl.arange(0, COLUMNS)
    channels = columns // 4 * 32 + columns % 4
    offsets = ((voxels // 8).to(tl.int64) * width + voxels % 8 * 4)[:, None] + channels[None, :]
    return offsets, (voxels < 8 * count)[:, None] & (columns // 4 < width // 32)[None, :], channels


@triton.jit
def load_matrix(matrices, index, width, COLUMNS: tl.constexpr):
    """This sample's [COLUMNS, OUTPUTS], of [matrices, B, lanes * 4, OUTPUTS]."""
    rows = tl.arange(0, COLUMNS)
    first = sample_of(matrices + index * tl.num_programs(2) * (width // 8) * OUTPUTS, width // 8, OUTPUTS)
    return load_as_stored(first, rows, rows < width // 8, tl.arange(0, OUTPUTS), OUTPUTS)


@triton.jit
def mixed_pair(x, lines, matrices, index, voxels, count, width, COLUMNS: tl.constexpr):
    offsets, inside, channels = lane_addresses(voxels, count, width, COLUMNS)
    values = tl.load(sample_of(x, count, width) + offsets, mask=inside, other=0.0)
    scale, shift = load_pair(lines + index * tl.num_programs(2) * 2 * width, channels, width)
    normalised = values.to(tl.float32) * scale + shift
    rectified = tl.where(normalised <= 0, 0.0, normalised).to(values.dtype)
    mixed = tl.dot(values, load_matrix(matrices, index, width, COLUMNS))
    return mixed + tl.dot(rectified, load_matrix(matrices, 4 + index, width, COLUMNS))


@triton.jit
def mix_kernel(
    x0, x1, x2, x3, lines, matrices, bias, y, count, width, VOXELS: tl.constexpr, COLUMNS: tl.constexpr
):
    voxels, outputs = tile_voxels(tl.program_id(0), VOXELS), tl.arange(0, OUTPUTS)
    total = mixed_pair(x0, lines, matrices, 0, voxels, count, width, COLUMNS)
    total += mixed_pair(x1, lines, matrices, 1, voxels, count, width, COLUMNS)
    total += mixed_pair(x2, lines, matrices, 2, voxels, count, width, COLUMNS)
    total += mixed_pair(x3, lines, matrices, 3, voxels, count, width, COLUMNS)
    total += load_row(sample_of(bias, 1, OUTPUTS), outputs, OUTPUTS)
    store_tile(sample_of(y, 8 * count, OUTPUTS), voxels, voxels < 8 * count, outputs, OUTPUTS, total)


@triton.jit
def mix_gradient_kernel(
    gradient, x, lines, matrices, of_x, sums, count, width, VOXELS: tl.constexpr, COLUMNS: tl.constexpr
):
    """For one volume: x's gradient while its norm's lines stay as they are, and three products with the gradient."""
    gradient = sample_of(gradient, 8 * count, OUTPUTS)
    x, of_x = sample_of(x, count, width), sample_of(of_x, count, width)
    rows, outputs = tl.arange(0, COLUMNS), tl.arange(0, OUTPUTS)
    scale, shift = load_pair(lines, lane_addresses(rows, count, width, COLUMNS)[2], width)
    direct, through_norm = load_matrix(matrices, 0, width, COLUMNS), load_matrix(matrices, 4, width, COLUMNS)
    with_x = tl.zeros((COLUMNS, OUTPUTS), tl.float32)
    with_mask, with_masked_x = with_x, with_x
    tile, parts = tl.program_id(0), tl.num_programs(0)
    while tile * VOXELS < 8 * count:
        voxels = tile_voxels(tile, VOXELS)
        offsets, inside, _ = lane_addresses(voxels, count, width, COLUMNS)
        values = tl.load(x + offsets, mask=inside, other=0.0)
        of_y = load_as_stored(gradient, voxels, voxels < 8 * count, outputs, OUTPUTS)
        mask = tl.where(values.to(tl.float32) * scale + shift <= 0, 0.0, 1.0)
        result = tl.dot(of_y, tl.trans(direct)) + tl.dot(of_y, tl.trans(through_norm)) * mask * scale
        tl.store(of_x + offsets, result.to(values.dtype), mask=inside)
        with_x += tl.dot(tl.trans(values), of_y)
        with_mask += tl.dot(tl.trans(mask.to(values.dtype)), of_y)
        with_masked_x += tl.dot(tl.trans(mask.to(values.dtype) * values), of_y)
        tile += parts
    size = width // 8
    sums = sample_of(sums, parts, 3 * size * OUTPUTS) + tl.program_id(0) * 3 * size * OUTPUTS
    store_tile(sums, rows, rows < size, outputs, OUTPUTS, with_x)
    store_tile(sums, size + rows, rows < size, outputs, OUTPUTS, with_mask)
    store_tile(sums, 2 * size + rows, rows < size, outputs, OUTPUTS, with_masked_x)


@triton.jit
def statistics_gradient_kernel(
    gradient,
    x,
    lines,
    gradient_lines,
    where_active,
    of_x,
    count,
    width,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    voxels, channels = tile_voxels(tl.program_id(0), VOXELS), tile_channels(CHANNELS)
    values = load_tile(sample_of(x, count, width), voxels, voxels < count, channels, width)
    scale, shift = load_pair(lines, channels, width)
    slope, offset = load_pair(gradient_lines, channels, width)
    of_active = load_row(sample_of(where_active, 1, width), channels, width) * scale
    tile = load_tile(sample_of(gradient, count, width), voxels, voxels < count, channels, width)
    tile += values * slope + offset + tl.where(values * scale + shift <= 0, 0.0, of_active)
    store_tile(sample_of(of_x, count, width), voxels, voxels < count, channels, width, tile)


def _mixing_sizes(x: Tensor) -> tuple[int, int, int, int]:
    return voxels_of(x), x.shape[-1], _VOXELS, max(16, triton.next_power_of_2(x.shape[-1] // 8))


def _tiles(x: Tensor) -> int:
    return triton.cdiv(8 * voxels_of(x), _VOXELS)


def _empty_mix(x0: Tensor, *_: Any) -> Tensor:
    return x0.new_empty(*x0.shape[:4], 8, OUTPUTS.value)


@torch.library.custom_op("nnunet_gmln::mix_lanes", mutates_args=())
def _mix(
    x0: Tensor, x1: Tensor, x2: Tensor, x3: Tensor, lines: Tensor, matrices: Tensor, bias: Tensor
) -> Tensor:
    y = _empty_mix(x0)
    mix_kernel[_tiles(x0), 1, len(y)](x0, x1, x2, x3, lines, matrices, bias, y, *_mixing_sizes(x0))
    return y


def _empty_mix_gradients(gradient: Tensor, x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = len(x), min(_PARTS, _tiles(x)), 3, x.shape[-1] // 8, OUTPUTS.value
    return torch.empty_like(x), x.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("nnunet_gmln::mix_lanes_gradients", mutates_args=())
def _mix_gradients(
    gradient: Tensor, x: Tensor, lines: Tensor, matrices: Tensor, index: int
) -> tuple[Tensor, Tensor]:
    of_x, sums = _empty_mix_gradients(gradient, x)
    mix_gradient_kernel[sums.shape[1], 1, len(x)](
        gradient, x, lines[index], matrices[index:], of_x, sums, *_mixing_sizes(x)
    )
    return of_x, sums


@torch.library.custom_op("nnunet_gmln::lane_statistics_gradient", mutates_args=())
def _statistics_gradient(
    gradient: Tensor, x: Tensor, lines: Tensor, gradient_lines: Tensor, where_active: Tensor
) -> Tensor:
    of_x, width = torch.empty_like(x), x.shape[-1]
    statistics_gradient_kernel[tile_grid(x)](
        gradient, x, lines, gradient_lines, where_active, of_x, voxels_of(x), width, *tile_shape(width)
    )
    return of_x


_mix.register_fake(_empty_mix)
_mix_gradients.register_fake(_empty_mix_gradients)
_statistics_gradient.register_fake(lambda gradient, x, *_: torch.empty_like(x))


class Statistics(torch.autograd.Function):
    """Gives x, its norm's [B, 2, C] scale and shift, and the averages of x and of the norm's ReLU.

    x passes through, so that its gradient is completed in one pass, with no volume for autograd to add.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float
    ) -> tuple[Tensor, ...]:
        ctx.count, ctx.eps = voxels_of(x), eps
        lines, averages, statistics = coefficients(
            partial_sums(x, None, None), weight, bias, groups, ctx.count, eps
        )
        active = partial_sums(x, None, lines).sum(1)
        ctx.save_for_backward(x, lines, statistics, active)
        return x.view_as(x), lines, averages, (active * lines.flip(1)).sum(1) / ctx.count

    @staticmethod
    def backward(
        ctx: Any, gradient: Tensor, of_lines: Tensor, of_averages: Tensor, of_rectified: Tensor
    ) -> tuple[Tensor | None, ...]:
        x, lines, statistics, active = ctx.saved_tensors
        where_active = (of_rectified / ctx.count).contiguous()
        sums = of_lines.flip(1).addcmul(active, where_active[:, None]).contiguous()
        gradient_lines, of_weight, of_bias = gradient_coefficients(
            sums[:, None], lines, statistics, of_averages, ctx.count, ctx.eps
        )
        of_x = _statistics_gradient(gradient.contiguous(), x, lines, gradient_lines, where_active)
        return of_x, of_weight, of_bias, None, None


class Mix(torch.autograd.Function):
    """`matrices` is [8, B, lanes * 4, 16]: for four volumes, and then for the ReLUs of their [4, B, 2, C] `lines`."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor, bias: Tensor, lines: Tensor, *volumes: Tensor) -> Tensor:
        matrices = matrices.to(volumes[0].dtype).contiguous()
        ctx.save_for_backward(matrices, lines, *volumes)
        return _mix(*volumes, lines, matrices, bias.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        (matrices, lines, *volumes), gradient = ctx.saved_tensors, gradient.contiguous()
        both = [_mix_gradients(gradient, x, lines, matrices, index) for index, x in enumerate(volumes)]
        sums = torch.stack([parts.sum(1) for _, parts in both])
        with_x, with_active = sums[:, :, 0], sums[:, :, 1:].flip(2)  # in the order of scale and shift
        # The kernel reads the lines of each octant's first voxel.
        of_lines = torch.zeros_like(lines).unflatten(-1, (-1, _LANE_WIDTH))
        of_lines[..., :4] = (with_active * matrices[4:, :, None]).sum(-1).unflatten(-1, (-1, 4))
        read = lines.unflatten(-1, (-1, _LANE_WIDTH))[..., :4].flatten(-2)
        of_matrices = torch.cat([with_x, (with_active * read[..., None]).sum(2)])
        of_bias = partial_sums(gradient, None, None)[:, :, 0].sum(1)
        return of_matrices, of_bias, of_lines.flatten(-2), *(of_x for of_x, _ in both)
