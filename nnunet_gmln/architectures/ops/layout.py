"""Moves between PyTorch's [B, C, D, H, W], our [B, D, H, W, C], and blocks of voxels packed as phases."""

from math import prod

from torch import Tensor

Block = tuple[int, int, int]

VOXEL: Block = (1, 1, 1)
OCTANT: Block = (2, 2, 2)
COLUMN: Block = (2, 2, 1)


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 4, 1, 2, 3)


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 4, 1)


def over_voxels(per_sample: Tensor, x: Tensor) -> Tensor:
    """[B, C] -> [B, 1, ..., 1, C], to broadcast against `x`."""
    return per_sample.reshape(per_sample.shape[0], *(1,) * (x.ndim - 2), -1)


def pack(x: Tensor, block: Block = OCTANT) -> Tensor:
    """[B, D, H, W, C] -> [B, D/d, H/h, W/w, d*h*w, C] for a block of d x h x w voxels."""
    batch, depth, height, width, channels = x.shape
    d, h, w = block
    blocks = x.reshape(batch, depth // d, d, height // h, h, width // w, w, channels)
    return blocks.permute(0, 1, 3, 5, 2, 4, 6, 7).reshape(
        batch, depth // d, height // h, width // w, prod(block), channels
    )


def unpack(x: Tensor, block: Block = OCTANT) -> Tensor:
    """The inverse of `pack`. A volume that is not packed stays as it is."""
    if x.ndim == 5:
        return x
    batch, depth, height, width, _, channels = x.shape
    d, h, w = block
    blocks = x.reshape(batch, depth, height, width, d, h, w, channels)
    return blocks.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(batch, depth * d, height * h, width * w, channels)
