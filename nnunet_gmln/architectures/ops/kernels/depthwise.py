"""The depthwise 3^3 convolution, at stride 1 or 2. Weights are [27, C], and programs share out the result's grid."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_gmln.architectures.ops.kernels.tiles import (
    coordinates,
    load_at,
    load_row,
    load_tile,
    locate,
    or_placeholder,
    sample_of,
    store_tile,
    tile_channels,
    tile_grid,
    tile_shape,
    tile_voxels,
)

_TILE_VALUES = 2048
_PROGRAMS_OF_A_SUM = 1024

# Each variant takes half a second to compile.
_for_any_sides = triton.jit(do_not_specialize=["parts", "x_d", "x_h", "x_w", "y_d", "y_h", "y_w"])


@_for_any_sides
def gather_kernel(
    x, weight, bias, y, width, x_d, x_h, x_w, y_d, y_h, y_w,
    STRIDE: tl.constexpr, MIRRORED: tl.constexpr, BIAS: tl.constexpr, VOXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    count, voxels, channels = y_d * y_h * y_w, tile_voxels(tl.program_id(0), VOXELS), tile_channels(CHANNELS)
    x = sample_of(x, x_d * x_h * x_w, width)
    d, h, w = coordinates(voxels, y_h, y_w)
    total = tl.zeros((VOXELS, CHANNELS), tl.float32)
    if BIAS:
        total += load_row(bias, channels, width)
    for i in range(3):
        for in_plane in tl.static_range(9):
            at_d, at_h, at_w = (
                d * STRIDE + i - 1,
                h * STRIDE + in_plane // 3 - 1,
                w * STRIDE + in_plane % 3 - 1,
            )
            tap = i * 9 + in_plane
            if MIRRORED:
                tap = 26 - tap
            values = load_at(x, at_d, at_h, at_w, x_d, x_h, x_w, channels, width)
            total += values.to(tl.float32) * load_row(weight + tap * width, channels, width)
    store_tile(sample_of(y, count, width), voxels, voxels < count, channels, width, total)


@_for_any_sides
def spread_kernel(
    y, weight, x, width, x_d, x_h, x_w, y_d, y_h, y_w, VOXELS: tl.constexpr, CHANNELS: tl.constexpr
):
    """The gradient of x at stride 2. Along an axis, an even voxel has the middle tap, and an odd one the others."""
    x, y = sample_of(x, x_d * x_h * x_w, width), sample_of(y, y_d * y_h * y_w, width)
    d, h, w = coordinates(tile_voxels(tl.program_id(0), VOXELS), y_h, y_w)
    channels = tile_channels(CHANNELS)
    for phase in tl.static_range(8):
        total = tl.zeros((VOXELS, CHANNELS), tl.float32)
        for i in tl.static_range(1 - phase // 4, 3, 2):
            for j in tl.static_range(1 - phase // 2 % 2, 3, 2):
                for k in tl.static_range(1 - phase % 2, 3, 2):
                    at_d, at_h, at_w = d + (2 - i) // 2, h + (2 - j) // 2, w + (2 - k) // 2
                    values = load_at(y, at_d, at_h, at_w, y_d, y_h, y_w, channels, width)
                    total += values.to(tl.float32) * load_row(
                        weight + (i * 9 + j * 3 + k) * width, channels, width
                    )
        written, inside = locate(2 * d + phase // 4, 2 * h + phase // 2 % 2, 2 * w + phase % 2, x_d, x_h, x_w)
        store_tile(x, written, inside, channels, width, total)


@_for_any_sides
def weight_gradient_kernel(
    x, gradient, sums, parts, width, x_d, x_h, x_w, y_d, y_h, y_w,
    STRIDE: tl.constexpr, VOXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """A program sums one row of three taps. A part's nine programs run together and share the cache."""
    count, channels = y_d * y_h * y_w, tile_channels(CHANNELS)
    x, gradient = sample_of(x, x_d * x_h * x_w, width), sample_of(gradient, count, width)
    part, row = tl.program_id(0) // 9, tl.program_id(0) % 9
    left = tl.zeros((VOXELS, CHANNELS), tl.float32)
    middle, right = left, left
    tile = part
    while tile * VOXELS < count:
        voxels = tile_voxels(tile, VOXELS)
        d, h, w = coordinates(voxels, y_h, y_w)
        d, h, w = d * STRIDE + row // 3 - 1, h * STRIDE + row % 3 - 1, w * STRIDE
        of_y = load_tile(gradient, voxels, voxels < count, channels, width)
        left += of_y * load_at(x, d, h, w - 1, x_d, x_h, x_w, channels, width).to(tl.float32)
        middle += of_y * load_at(x, d, h, w, x_d, x_h, x_w, channels, width).to(tl.float32)
        right += of_y * load_at(x, d, h, w + 1, x_d, x_h, x_w, channels, width).to(tl.float32)
        tile += parts
    first = sample_of(sums, parts, 27 * width) + (part * width + channels) * 27 + row * 3
    tl.store(first, tl.sum(left, 0), mask=channels < width)
    tl.store(first + 1, tl.sum(middle, 0), mask=channels < width)
    tl.store(first + 2, tl.sum(right, 0), mask=channels < width)


def _sizes(x: Tensor, y: Tensor) -> tuple[int, ...]:
    return x.shape[-1], *x.shape[1:4], *y.shape[1:4]


def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], *((side - 1) // stride + 1 for side in x.shape[1:4]), x.shape[-1])


@torch.library.custom_op("nnunet_gmln::depthwise_conv", mutates_args=())
def _gather(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, mirrored: bool) -> Tensor:
    y = _empty_output(x, weight, bias, stride)
    gather_kernel[tile_grid(y, _TILE_VALUES)](
        x, weight, or_placeholder(bias, weight), y, *_sizes(x, y),
        stride, mirrored, bias is not None, *tile_shape(x.shape[-1], _TILE_VALUES),
    )  # fmt: skip
    return y


@torch.library.custom_op("nnunet_gmln::depthwise_spread", mutates_args=())
def _spread(y: Tensor, weight: Tensor, shape: Sequence[int]) -> Tensor:
    x = y.new_empty(shape)
    spread_kernel[tile_grid(y, _TILE_VALUES)](
        y, weight, x, *_sizes(x, y), *tile_shape(y.shape[-1], _TILE_VALUES)
    )
    return x


def _empty_sums(gradient: Tensor, x: Tensor, stride: int) -> Tensor:
    tiles, slices, batch = tile_grid(gradient, _TILE_VALUES)
    parts = min(tiles, triton.cdiv(_PROGRAMS_OF_A_SUM, 9 * slices * batch))
    return x.new_empty(batch * parts, x.shape[-1], 27, dtype=torch.float32)


@torch.library.custom_op("nnunet_gmln::depthwise_weight_gradients", mutates_args=())
def _weight_gradients(gradient: Tensor, x: Tensor, stride: int) -> Tensor:
    """One for each part of each sample."""
    sums = _empty_sums(gradient, x, stride)
    parts = len(sums) // len(x)
    weight_gradient_kernel[9 * parts, *tile_grid(gradient, _TILE_VALUES)[1:]](
        x, gradient, sums, parts, *_sizes(x, gradient), stride, *tile_shape(x.shape[-1], _TILE_VALUES)
    )
    return sums


_gather.register_fake(_empty_output)
_spread.register_fake(lambda y, weight, shape: y.new_empty(shape))
_weight_gradients.register_fake(_empty_sums)


class Depthwise(torch.autograd.Function):
    """Takes a contiguous x and PyTorch's [C, 1, 3, 3, 3] weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        by_tap = weight.flatten(1).T.contiguous()
        ctx.save_for_backward(x, by_tap)
        ctx.stride, ctx.has_bias = stride, bias is not None
        return _gather(x, by_tap, bias, stride, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, by_tap), gradient = ctx.saved_tensors, gradient.contiguous()
        of_x = (
            _gather(gradient, by_tap, None, 1, True)
            if ctx.stride == 1
            else _spread(gradient, by_tap, x.shape)
        )
        of_weight = _weight_gradients(gradient, x, ctx.stride).sum(0).view(-1, 1, 3, 3, 3)
        of_bias = gradient.sum((0, 1, 2, 3), dtype=torch.float32) if ctx.has_bias else None
        return of_x, of_weight, of_bias, None
