"""A convolution's bias and its ReLU, leaky or not, in one pass each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_gmln.architectures.ops.kernels.tiles import (
    MOST_PARTS,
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


@triton.jit
def activation_kernel(x, bias, y, slope, count, width, VOXELS: tl.constexpr, CHANNELS: tl.constexpr):
    voxels, channels = tile_voxels(tl.program_id(0), VOXELS), tile_channels(CHANNELS)
    values = load_tile(sample_of(x, count, width), voxels, voxels < count, channels, width)
    values += load_row(bias, channels, width)
    values = tl.where(values > 0, values, values * slope)
    store_tile(sample_of(y, count, width), voxels, voxels < count, channels, width, values)


@triton.jit
def gradient_kernel(
    gradient, y, of_x, sums, slope, count, width, VOXELS: tl.constexpr, CHANNELS: tl.constexpr
):
    gradient, y, of_x = (
        sample_of(gradient, count, width),
        sample_of(y, count, width),
        sample_of(of_x, count, width),
    )
    tile, parts, channels = tl.program_id(0), tl.num_programs(0), tile_channels(CHANNELS)
    total = tl.zeros((VOXELS, CHANNELS), tl.float32)
    while tile * VOXELS < count:
        voxels = tile_voxels(tile, VOXELS)
        values = load_tile(gradient, voxels, voxels < count, channels, width)
        values = tl.where(load_tile(y, voxels, voxels < count, channels, width) > 0, values, values * slope)
        store_tile(of_x, voxels, voxels < count, channels, width, values)
        total += values
        tile += parts
    row = sample_of(sums, parts, width) + tl.program_id(0) * width + channels
    tl.store(row, tl.sum(total, 0), mask=channels < width)


@torch.library.custom_op("nnunet_gmln::activation", mutates_args=())
def _activate(x: Tensor, bias: Tensor, slope: float) -> Tensor:
    y, width = torch.empty_like(x), x.shape[-1]
    activation_kernel[tile_grid(x)](x, bias, y, slope, voxels_of(x), width, *tile_shape(width))
    return y


def _empty_gradients(gradient: Tensor, y: Tensor, slope: float) -> tuple[Tensor, Tensor]:
    parts = min(MOST_PARTS, tile_grid(y)[0])
    return torch.empty_like(y), y.new_empty(len(y), parts, y.shape[-1], dtype=torch.float32)


@torch.library.custom_op("nnunet_gmln::activation_gradients", mutates_args=())
def _gradients(gradient: Tensor, y: Tensor, slope: float) -> tuple[Tensor, Tensor]:
    (of_x, sums), width = _empty_gradients(gradient, y, slope), y.shape[-1]
    gradient_kernel[sums.shape[1], *tile_grid(y)[1:]](
        gradient, y, of_x, sums, slope, voxels_of(y), width, *tile_shape(width)
    )
    return of_x, sums


_activate.register_fake(lambda x, *_: torch.empty_like(x))
_gradients.register_fake(_empty_gradients)


class Activate(torch.autograd.Function):
    """Takes a contiguous x. `slope` is that below zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, slope: float) -> Tensor:
        y, ctx.slope = _activate(x, bias.contiguous(), slope), slope
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        of_x, sums = _gradients(gradient.contiguous(), *ctx.saved_tensors, ctx.slope)
        return of_x, sums.sum((0, 1)), None
