"""Addressing shared by the kernels. A tile is [voxels, channels] of one sample."""

import triton
import triton.language as tl

TILE_VOXELS = 128
MOST_PARTS = 256  # programs that share one sum over a sample's voxels


def parts_for(voxels: int) -> int:
    return min(MOST_PARTS, triton.cdiv(voxels, TILE_VOXELS))


@triton.jit
def sample_of(pointer, count, width):
    """Where this program's sample starts. The sample is always the grid's last axis."""
    return pointer + tl.program_id(2).to(tl.int64) * count * width


@triton.jit
def tile_voxels(tile, VOXELS: tl.constexpr):
    return tile * VOXELS + tl.arange(0, VOXELS)


@triton.jit
def load_tile(pointer, voxels, inside, channels, width):
    mask = inside[:, None] & (channels < width)[None, :]
    return tl.load(
        pointer + voxels[:, None].to(tl.int64) * width + channels[None, :], mask=mask, other=0.0
    ).to(tl.float32)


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
def tap_offsets(tap):
    return tap // 9 - 1, tap // 3 % 3 - 1, tap % 3 - 1


@triton.jit
def locate(d, h, w, depth, height, width):
    """The voxels at these coordinates, and which of them exist."""
    inside = (d >= 0) & (d < depth) & (h >= 0) & (h < height) & (w >= 0) & (w < width)
    return (d * height + h) * width + w, inside
