"""The 3^3 convolution with at most four channels on one side, as matrix products of what a program gathers.

A voxel's 27 neighbours on the narrow side are one row of 128 values. That side is padded to four channels.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nnunet_gmln.architectures.ops.kernels.tiles import (
    load_as_stored,
    load_at,
    locate,
    sample_of,
    store_tile,
    tile_voxels,
)

_NARROW, _WIDEST = 4, 64
_LINE_VOXELS, _PLANE_VOXELS = 64, 128
_SLICES_OF_A_PROGRAM = 16
_PARTS = 512


def fits(weight: Tensor) -> bool:
    return (
        weight.shape[2:] == (3, 3, 3)
        and min(weight.shape[:2]) <= _NARROW
        and max(weight.shape[:2]) <= _WIDEST
    )


@triton.jit
def line_with_neighbours(narrow, line, depth, height, breadth, VOXELS: tl.constexpr):
    """A piece of a line along W: its voxels, which of them exist, and their [VOXELS, 128] neighbours."""
    pieces = tl.cdiv(breadth, VOXELS)
    d, h, w = line // pieces // height, line // pieces % height, tile_voxels(line % pieces, VOXELS)
    columns = tl.arange(0, 128)[None, :]
    tap = columns // 4
    read, inside = locate(
        d + tap // 9 - 1, h + tap // 3 % 3 - 1, w[:, None] + tap % 3 - 1, depth, height, breadth
    )
    neighbours = tl.load(narrow + read * 4 + columns % 4, mask=inside & (tap < 27), other=0.0)
    return (d * height + h) * breadth + w, w < breadth, neighbours


@triton.jit
def widen_kernel(
    narrow, weight, wide, width, depth, height, breadth, VOXELS: tl.constexpr, CHANNELS: tl.constexpr
):
    count, channels, rows = depth * height * breadth, tl.arange(0, CHANNELS), tl.arange(0, 128)
    voxels, inside, neighbours = line_with_neighbours(
        sample_of(narrow, count, 4), tl.program_id(0), depth, height, breadth, VOXELS
    )
    result = tl.dot(neighbours, load_as_stored(weight, rows, rows < 108, channels, width))
    store_tile(sample_of(wide, count, width), voxels, inside, channels, width, result)


@triton.jit
def weight_gradient_kernel(
    narrow, wide, sums, width, depth, height, breadth, VOXELS: tl.constexpr, CHANNELS: tl.constexpr
):
    count, channels, rows = depth * height * breadth, tl.arange(0, CHANNELS), tl.arange(0, 128)
    narrow, wide = sample_of(narrow, count, 4), sample_of(wide, count, width)
    total = tl.zeros((128, CHANNELS), tl.float32)
    line, parts = tl.program_id(0), tl.num_programs(0)
    while line < depth * height * tl.cdiv(breadth, VOXELS):
        voxels, inside, neighbours = line_with_neighbours(narrow, line, depth, height, breadth, VOXELS)
        total += tl.dot(tl.trans(neighbours), load_as_stored(wide, voxels, inside, channels, width))
        line += parts
    store_tile(
        sample_of(sums, parts * 108, width), tl.program_id(0) * 108 + rows, rows < 108, channels, width, total
    )


@triton.jit
def narrow_kernel(
    wide, weight, narrow, outputs, width, depth, height, breadth,
    SLICES: tl.constexpr, VOXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Walks along D. Each slice is read once, and adds to three results that take turns in the total's columns."""
    plane, channels, columns = height * breadth, tl.arange(0, CHANNELS), tl.arange(0, 16)
    wide, narrow = sample_of(wide, depth * plane, width), sample_of(narrow, depth * plane, outputs)
    voxels, first = tile_voxels(tl.program_id(0), VOXELS), tl.program_id(1) * SLICES
    h, w = voxels // breadth, voxels % breadth
    total = tl.zeros((VOXELS, 16), tl.float32)
    for step in range(SLICES + 2):
        d, along_d = tl.zeros_like(h) + first + step - 1, (step + columns // 4) % 3
        for in_plane in tl.static_range(9):
            at_h, at_w = h + in_plane // 3 - 1, w + in_plane % 3 - 1
            rows = (along_d * 9 + in_plane) * 4 + columns % 4
            total += tl.dot(
                load_at(wide, d, at_h, at_w, depth, height, breadth, channels, width),
                tl.trans(load_as_stored(weight, rows, columns < 12, channels, width)),
            )
        is_done = (along_d == 2) & (columns < 12)
        exists = (voxels < plane) & (d > first) & (d <= depth)
        tl.store(
            narrow + ((d - 1) * plane + voxels)[:, None] * outputs + columns[None, :] % 4,
            total.to(narrow.dtype.element_ty),
            mask=exists[:, None] & (is_done & (columns % 4 < outputs))[None, :],
        )
        total = tl.where(is_done[None, :], 0.0, total)


def _sizes(wide: Tensor) -> tuple[int, ...]:
    return wide.shape[-1], *wide.shape[1:4]


def _tile_channels(wide: Tensor) -> int:
    return max(16, triton.next_power_of_2(wide.shape[-1]))


def _lines(x: Tensor) -> int:
    return x.shape[1] * x.shape[2] * triton.cdiv(x.shape[3], _LINE_VOXELS)


@torch.library.custom_op("nnunet_gmln::widen", mutates_args=())
def _widen(narrow: Tensor, weight: Tensor) -> Tensor:
    wide = narrow.new_empty(*narrow.shape[:4], weight.shape[-1])
    widen_kernel[_lines(wide), 1, len(wide)](
        narrow, weight, wide, *_sizes(wide), _LINE_VOXELS, _tile_channels(wide)
    )
    return wide


@torch.library.custom_op("nnunet_gmln::narrow", mutates_args=())
def _narrow(wide: Tensor, weight: Tensor, outputs: int) -> Tensor:
    batch, depth, height, breadth, _ = wide.shape
    narrow, slices = wide.new_empty(batch, depth, height, breadth, outputs), _SLICES_OF_A_PROGRAM
    narrow_kernel[triton.cdiv(height * breadth, _PLANE_VOXELS), triton.cdiv(depth, slices), batch](
        wide,
        weight,
        narrow,
        outputs,
        *_sizes(wide),
        slices,
        _PLANE_VOXELS,
        _tile_channels(wide),
        num_stages=1,
    )
    return narrow


def _empty_sums(narrow: Tensor, wide: Tensor) -> Tensor:
    return wide.new_empty(
        len(wide), min(_PARTS, _lines(wide)), 3, 3, 3, _NARROW, wide.shape[-1], dtype=torch.float32
    )


@torch.library.custom_op("nnunet_gmln::narrow_weight_gradients", mutates_args=())
def _weight_gradients(narrow: Tensor, wide: Tensor) -> Tensor:
    sums = _empty_sums(narrow, wide)
    weight_gradient_kernel[sums.shape[1], 1, len(sums)](
        narrow, wide, sums, *_sizes(wide), _LINE_VOXELS, _tile_channels(wide)
    )
    return sums


_widen.register_fake(lambda narrow, weight: narrow.new_empty(*narrow.shape[:4], weight.shape[-1]))
_narrow.register_fake(lambda wide, weight, outputs: wide.new_empty(*wide.shape[:4], outputs))
_weight_gradients.register_fake(_empty_sums)


def _filled(narrow: Tensor) -> Tensor:
    missing = _NARROW - narrow.shape[-1]
    return (F.pad(narrow, (0, missing)) if missing else narrow).contiguous()


def _by_tap(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """[wide, narrow, 3, 3, 3] -> [3, 3, 3, 4, wide]."""
    return _filled(weight.permute(2, 3, 4, 0, 1).to(dtype)).mT.contiguous()


class NarrowConv(torch.autograd.Function):
    """For a `weight` that `fits`. The gradient of x is the convolution the other way, with a mirrored kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.widens = weight.shape[1] <= _NARROW
        x = _filled(x) if ctx.widens else x.contiguous()
        by_tap = _by_tap(weight if ctx.widens else weight.transpose(0, 1), x.dtype)
        ctx.save_for_backward(x, by_tap)
        ctx.channels = weight.shape[1] if ctx.widens else len(weight)
        return _widen(x, by_tap) if ctx.widens else _narrow(x, by_tap, ctx.channels)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        x, by_tap = ctx.saved_tensors
        narrow, wide = (x, gradient.contiguous()) if ctx.widens else (_filled(gradient), x)
        sums = _weight_gradients(narrow, wide).sum((0, 1))[..., : ctx.channels, :]
        if not ctx.widens:
            return _widen(narrow, by_tap.flip(0, 1, 2)), sums.flip(0, 1, 2).permute(3, 4, 0, 1, 2)
        of_x = _narrow(wide, by_tap.flip(0, 1, 2), ctx.channels) if ctx.needs_input_grad[0] else None
        return of_x, sums.permute(4, 3, 0, 1, 2)
