"""Addressing shared by the kernels. A tile is [voxels, channels], with voxels counted through the whole batch."""

import triton
import triton.language as tl

TILE_VOXELS = 128
TILES_PER_SUM = 32


def dot_width(channels: int) -> int:
    """Tensor cores multiply sides that are powers of two, from 16."""
    return max(16, triton.next_power_of_2(channels))


@triton.jit
def tile_voxels(tile, VOXELS: tl.constexpr):
    return tile.to(tl.int64) * VOXELS + tl.arange(0, VOXELS)


@triton.jit
def load_tile(pointer, voxels, inside, channels, width):
    mask = inside[:, None] & (channels < width)[None, :]
    return tl.load(pointer + voxels[:, None] * width + channels[None, :], mask=mask, other=0.0)


@triton.jit
def store_tile(pointer, voxels, inside, channels, width, tile):
    mask = inside[:, None] & (channels < width)[None, :]
    tl.store(
        pointer + voxels[:, None] * width + channels[None, :], tile.to(pointer.dtype.element_ty), mask=mask
    )


@triton.jit
def coordinates(voxels, depth, height, width):
    return (
        voxels // (depth * height * width),
        voxels // (height * width) % depth,
        voxels // width % height,
        voxels % width,
    )


@triton.jit
def tap_offsets(tap):
    return tap // 9 - 1, tap // 3 % 3 - 1, tap % 3 - 1


@triton.jit
def locate(sample, d, h, w, depth, height, width):
    """The voxels at these coordinates, and which of them exist."""
    inside = (d >= 0) & (d < depth) & (h >= 0) & (h < height) & (w >= 0) & (w < width)
    return ((sample * depth + d) * height + h) * width + w, inside
