"""The two passes of a norm and its activation, each reading a volume once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_gmln.architectures.ops.kernels.tiles import (
    TILE_VOXELS,
    TILES_PER_SUM,
    load_tile,
    store_tile,
    tile_voxels,
)

_TILE_CHANNELS = 32


@triton.jit
def sums_kernel(
    x, other, sums, count, width, VOXELS: tl.constexpr, CHANNELS: tl.constexpr, TILES: tl.constexpr
):
    part, sample = tl.program_id(0), tl.program_id(1).to(tl.int64)
    channels = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    total = tl.zeros((VOXELS, CHANNELS), tl.float32)
    product = tl.zeros((VOXELS, CHANNELS), tl.float32)
    for tile in range(TILES):
        voxels = tile_voxels(part * TILES + tile, VOXELS)
        values = load_tile(x, sample * count + voxels, voxels < count, channels, width).to(tl.float32)
        total += values
        product += values * load_tile(other, sample * count + voxels, voxels < count, channels, width)
    row = sums + (sample * tl.num_programs(0) + part) * 2 * width + channels
    tl.store(row, tl.sum(total, 0), mask=channels < width)
    tl.store(row + width, tl.sum(product, 0), mask=channels < width)


@triton.jit
def affine_kernel(
    x, scale, shift, y, count, width, RELU: tl.constexpr, VOXELS: tl.constexpr, CHANNELS: tl.constexpr
):
    voxels, sample = tile_voxels(tl.program_id(0), VOXELS), tl.program_id(1).to(tl.int64)
    channels = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    values = load_tile(x, sample * count + voxels, voxels < count, channels, width).to(tl.float32)
    values *= tl.load(scale + sample * width + channels, mask=channels < width)[None, :]
    values += tl.load(shift + sample * width + channels, mask=channels < width)[None, :]
    if RELU:
        values = tl.where(values < 0, 0.0, values)  # keeps NaN, unlike `maximum`
    store_tile(y, sample * count + voxels, voxels < count, channels, width, values)


def _sizes(x: Tensor) -> tuple[int, int, int, int]:
    batch, width = x.shape[0], x.shape[-1]
    return batch, x.numel() // (batch * width), width, min(_TILE_CHANNELS, triton.next_power_of_2(width))


@torch.library.custom_op("nnunet_gmln::channel_sums", mutates_args=())
def channel_sums(x: Tensor, other: Tensor) -> Tensor:
    """[2, B, C]: the sums over the voxels of x and of x * other."""
    batch, count, width, channels = _sizes(x)
    parts = triton.cdiv(count, TILE_VOXELS * TILES_PER_SUM)
    sums = x.new_empty(batch, parts, 2, width, dtype=torch.float32)
    sums_kernel[parts, batch, triton.cdiv(width, channels)](
        x.contiguous(), other.contiguous(), sums, count, width, TILE_VOXELS, channels, TILES_PER_SUM
    )
    return sums.sum(1).transpose(0, 1)


@torch.library.custom_op("nnunet_gmln::channel_affine", mutates_args=())
def channel_affine(x: Tensor, scale: Tensor, shift: Tensor, relu: bool) -> Tensor:
    batch, count, width, channels = _sizes(x)
    y = x.new_empty(x.shape)
    affine_kernel[triton.cdiv(count, TILE_VOXELS), batch, triton.cdiv(width, channels)](
        x.contiguous(), scale.contiguous(), shift.contiguous(), y, count, width, relu, TILE_VOXELS, channels
    )
    return y
