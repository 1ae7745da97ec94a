"""Addressing shared by the kernels. A tile is [voxels, channels] of one sample."""

from math import prod

import triton
import triton.language as tl
from torch import Tensor

TILE_VALUES = 4096
MOST_PARTS = 256  # programs that share one sum over a sample's voxels


def tile_shape(width: int, values: int = TILE_VALUES) -> tuple[int, int]:
    channels = min(32, triton.next_power_of_2(width))
    return values // channels, channels


def voxels_of(x: Tensor) -> int:
    return prod(x.shape[1:-1])


def tile_grid(x: Tensor, values: int = TILE_VALUES) -> tuple[int, int, int]:
    """A program for each tile of x."""
    voxels, channels = tile_shape(x.shape[-1], values)
    return triton.cdiv(voxels_of(x), voxels), triton.cdiv(x.shape[-1], channels), len(x)


def or_placeholder(tensor: Tensor | None, placeholder: Tensor) -> Tensor:
    return placeholder if tensor is None else tensor


@triton.jit
def sample_of(pointer, count, width):
    """Where this program's sample starts. The sample is always the grid's last axis."""
    return pointer + tl.program_id(2).to(tl.int64) * count * width


@triton.jit
def tile_voxels(tile, VOXELS: tl.constexpr):
    return tile * VOXELS + tl.arange(0, VOXELS)


@triton.jit
def tile_channels(CHANNELS: tl.constexpr):
    return tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit
def load_row(pointer, channels, width):
    """A value for each channel, to broadcast over a tile."""
    return tl.load(pointer + channels, mask=channels < width, other=0.0).to(tl.float32)[None, :]


@triton.jit
def load_as_stored(pointer, voxels, inside, channels, width):
    mask = inside[:, None] & (channels < width)[None, :]
    return tl.load(pointer + voxels[:, None].to(tl.int64) * width + channels[None, :], mask=mask, other=0.0)


@triton.jit
def load_tile(pointer, voxels, inside, channels, width):
    return load_as_stored(pointer, voxels, inside, channels, width).to(tl.float32)


@triton.jit
def store_tile(pointer, voxels, inside, channels, width, tile):
    mask = inside[:, None] & (channels < width)[None, :]
    tl.store(
        pointer + voxels[:, None].to(tl.int64) * width + channels[None, :],
        tile.to(pointer.dtype.element_ty),
        mask=mask,
    )


@triton.jit
def coordinates(voxels, height, width):
    return voxels // (height * width), voxels // width % height, voxels % width


@triton.jit
def locate(d, h, w, depth, height, width):
    """The voxels at these coordinates, and which of them exist."""
    inside = (d >= 0) & (d < depth) & (h >= 0) & (h < height) & (w >= 0) & (w < width)
    return (d * height + h) * width + w, inside


@triton.jit
def load_at(pointer, d, h, w, depth, height, breadth, channels, width):
    """The tile at these coordinates of a zero-padded volume, in the type that it is stored in."""
    voxels, inside = locate(d, h, w, depth, height, breadth)
    return load_as_stored(pointer, voxels, inside, channels, width)
