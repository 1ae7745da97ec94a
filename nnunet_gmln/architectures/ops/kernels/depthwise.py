"""The depthwise 3^3 convolution, at stride 1 or 2."""

from math import prod
from typing import Any, Sequence  # noqa: UP035 - torch 2.6 infers no schema from collections.abc's

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_gmln.architectures.ops.kernels.tiles import (
    TILE_VOXELS,
    coordinates,
    load_tile,
    locate,
    parts_for,
    sample_of,
    store_tile,
    tap_offsets,
    tile_voxels,
)

_TILE_CHANNELS = 16
_MOST_PARTS = 64  # each has a program for every tap


@triton.jit
def gather_kernel(
    source, weight, target, width, source_d, source_h, source_w, target_d, target_h, target_w,
    STRIDE: tl.constexpr, TRANSPOSED: tl.constexpr, VOXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    count = target_d * target_h * target_w
    source = sample_of(source, source_d * source_h * source_w, width)
    voxels = tile_voxels(tl.program_id(0), VOXELS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    d, h, w = coordinates(voxels, target_h, target_w)
    total = tl.zeros((VOXELS, CHANNELS), tl.float32)
    for tap in range(27):
        along_d, along_h, along_w = tap_offsets(tap)
        if TRANSPOSED:
            # Shifted by a stride, so that what is divided is never negative.
            at_d, at_h, at_w = d - along_d + STRIDE, h - along_h + STRIDE, w - along_w + STRIDE
            read, inside = locate(
                at_d // STRIDE - 1, at_h // STRIDE - 1, at_w // STRIDE - 1, source_d, source_h, source_w
            )
            inside &= (at_d % STRIDE == 0) & (at_h % STRIDE == 0) & (at_w % STRIDE == 0)
        else:
            read, inside = locate(
                d * STRIDE + along_d, h * STRIDE + along_h, w * STRIDE + along_w, source_d, source_h, source_w
            )
        taps = tl.load(weight + channels * 27 + tap, mask=channels < width).to(tl.float32)
        total += load_tile(source, read, inside & (voxels < count), channels, width) * taps[None, :]
    store_tile(sample_of(target, count, width), voxels, voxels < count, channels, width, total)


@triton.jit
def weight_gradient_kernel(
    x, gradient, sums, parts, width, x_d, x_h, x_w, y_d, y_h, y_w,
    STRIDE: tl.constexpr, VOXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    count = y_d * y_h * y_w
    x, gradient = sample_of(x, x_d * x_h * x_w, width), sample_of(gradient, count, width)
    part, tap = (
        tl.program_id(0) // 27,
        tl.program_id(0) % 27,
    )  # a part's taps run together and share the cache
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    along_d, along_h, along_w = tap_offsets(tap)
    total = tl.zeros((VOXELS, CHANNELS), tl.float32)
    tile = part
    while tile * VOXELS < count:
        voxels = tile_voxels(tile, VOXELS)
        d, h, w = coordinates(voxels, y_h, y_w)
        read, inside = locate(d * STRIDE + along_d, h * STRIDE + along_h, w * STRIDE + along_w, x_d, x_h, x_w)
        values = load_tile(x, read, inside & (voxels < count), channels, width)
        total += values * load_tile(gradient, voxels, voxels < count, channels, width)
        tile += parts
    row = sample_of(sums, parts, 27 * width) + (part * width + channels) * 27 + tap
    tl.store(row, tl.sum(total, 0), mask=channels < width)


def _gather(source: Tensor, weight: Tensor, target: Tensor, stride: int, *, transposed: bool) -> Tensor:
    batch, *sides, width = target.shape
    gather_kernel[triton.cdiv(prod(sides), TILE_VOXELS), triton.cdiv(width, _TILE_CHANNELS), batch](
        source.contiguous(), weight.contiguous(), target, width, *source.shape[1:4], *sides,
        stride, transposed, TILE_VOXELS, _TILE_CHANNELS,
    )  # fmt: skip
    return target


def _empty_output(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    return x.new_empty(x.shape[0], *((side - 1) // stride + 1 for side in x.shape[1:4]), x.shape[-1])


@torch.library.custom_op("nnunet_gmln::depthwise_conv", mutates_args=())
def depthwise_conv(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    return _gather(x, weight, _empty_output(x, weight, stride), stride, transposed=False)


@torch.library.custom_op("nnunet_gmln::depthwise_input_gradient", mutates_args=())
def _input_gradient(gradient: Tensor, weight: Tensor, shape: Sequence[int], stride: int) -> Tensor:
    return _gather(gradient, weight, gradient.new_empty(shape), stride, transposed=True)


def _empty_sums(gradient: Tensor, x: Tensor, stride: int) -> Tensor:
    parts = min(_MOST_PARTS, parts_for(prod(gradient.shape[1:4])))
    return x.new_empty(len(x) * parts, x.shape[-1], 1, 3, 3, 3, dtype=torch.float32)


@torch.library.custom_op("nnunet_gmln::depthwise_weight_gradients", mutates_args=())
def _weight_gradients(gradient: Tensor, x: Tensor, stride: int) -> Tensor:
    """One for each part of each sample."""
    sums, (batch, *sides, width) = _empty_sums(gradient, x, stride), gradient.shape
    parts = len(sums) // batch
    weight_gradient_kernel[27 * parts, triton.cdiv(width, _TILE_CHANNELS), batch](
        x.contiguous(), gradient.contiguous(), sums, parts, width, *x.shape[1:4], *sides,
        stride, TILE_VOXELS, _TILE_CHANNELS,
    )  # fmt: skip
    return sums


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.stride = inputs[2]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    x, weight = ctx.saved_tensors
    gradient = gradient.contiguous()
    of_weight = _weight_gradients(gradient, x, ctx.stride).sum(0).to(weight.dtype)
    return _input_gradient(gradient, weight, x.shape, ctx.stride), of_weight, None


depthwise_conv.register_fake(_empty_output)
_input_gradient.register_fake(lambda gradient, weight, shape, stride: gradient.new_empty(shape))
_weight_gradients.register_fake(_empty_sums)
depthwise_conv.register_autograd(_backward, setup_context=_save)
