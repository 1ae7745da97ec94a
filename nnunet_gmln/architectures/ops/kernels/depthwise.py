"""The depthwise 3^3 convolution, at stride 1 or 2."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_gmln.architectures.ops.kernels.tiles import (
    TILE_VOXELS,
    TILES_PER_SUM,
    coordinates,
    load_tile,
    locate,
    store_tile,
    tap_offsets,
    tile_voxels,
)

_TILE_CHANNELS = 16


@triton.jit
def gather_kernel(
    source, weight, target, count, width, source_d, source_h, source_w, target_d, target_h, target_w,
    STRIDE: tl.constexpr, TRANSPOSED: tl.constexpr, VOXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    voxels = tile_voxels(tl.program_id(0), VOXELS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    sample, d, h, w = coordinates(voxels, target_d, target_h, target_w)
    total = tl.zeros((VOXELS, CHANNELS), tl.float32)
    for tap in range(27):
        along_d, along_h, along_w = tap_offsets(tap)
        if TRANSPOSED:
            # Shifted by a stride, so that what is divided is never negative.
            at_d, at_h, at_w = d - along_d + STRIDE, h - along_h + STRIDE, w - along_w + STRIDE
            read, inside = locate(
                sample,
                at_d // STRIDE - 1,
                at_h // STRIDE - 1,
                at_w // STRIDE - 1,
                source_d,
                source_h,
                source_w,
            )
            inside &= (at_d % STRIDE == 0) & (at_h % STRIDE == 0) & (at_w % STRIDE == 0)
        else:
            read, inside = locate(
                sample,
                d * STRIDE + along_d,
                h * STRIDE + along_h,
                w * STRIDE + along_w,
                source_d,
                source_h,
                source_w,
            )
        taps = tl.load(weight + channels * 27 + tap, mask=channels < width).to(tl.float32)
        total += load_tile(source, read, inside & (voxels < count), channels, width) * taps[None, :]
    store_tile(target, voxels, voxels < count, channels, width, total)


@triton.jit
def weight_gradient_kernel(
    x, gradient, sums, count, width, x_d, x_h, x_w, y_d, y_h, y_w,
    STRIDE: tl.constexpr, VOXELS: tl.constexpr, CHANNELS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    part, tap = (
        tl.program_id(0) // 27,
        tl.program_id(0) % 27,
    )  # a part's taps run together and share the cache
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    along_d, along_h, along_w = tap_offsets(tap)
    total = tl.zeros((VOXELS, CHANNELS), tl.float32)
    for tile in range(TILES):
        voxels = tile_voxels(part * TILES + tile, VOXELS)
        sample, d, h, w = coordinates(voxels, y_d, y_h, y_w)
        read, inside = locate(
            sample, d * STRIDE + along_d, h * STRIDE + along_h, w * STRIDE + along_w, x_d, x_h, x_w
        )
        values = load_tile(x, read, inside & (voxels < count), channels, width).to(tl.float32)
        total += values * load_tile(gradient, voxels, voxels < count, channels, width)
    tl.store(sums + (part * width + channels) * 27 + tap, tl.sum(total, 0), mask=channels < width)


def _gather(source: Tensor, weight: Tensor, target: Tensor, stride: int, *, transposed: bool) -> Tensor:
    count, width = prod(target.shape[:-1]), target.shape[-1]
    gather_kernel[triton.cdiv(count, TILE_VOXELS), triton.cdiv(width, _TILE_CHANNELS)](
        source.contiguous(), weight.contiguous(), target, count, width, *source.shape[1:4], *target.shape[1:4],
        stride, transposed, TILE_VOXELS, _TILE_CHANNELS,
    )  # fmt: skip
    return target


def _empty_output(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    return x.new_empty(x.shape[0], *((side - 1) // stride + 1 for side in x.shape[1:4]), x.shape[-1])


@torch.library.custom_op("nnunet_gmln::depthwise_conv", mutates_args=())
def depthwise_conv(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    return _gather(x, weight, _empty_output(x, weight, stride), stride, transposed=False)


@torch.library.custom_op("nnunet_gmln::depthwise_conv_backward", mutates_args=())
def _gradients(gradient: Tensor, x: Tensor, weight: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    gradient = gradient.contiguous()
    count, width = prod(gradient.shape[:-1]), x.shape[-1]
    parts = triton.cdiv(count, TILE_VOXELS * TILES_PER_SUM)
    sums = x.new_empty(parts, *weight.shape, dtype=torch.float32)
    weight_gradient_kernel[27 * parts, triton.cdiv(width, _TILE_CHANNELS)](
        x.contiguous(), gradient, sums, count, width, *x.shape[1:4], *gradient.shape[1:4],
        stride, TILE_VOXELS, _TILE_CHANNELS, TILES_PER_SUM,
    )  # fmt: skip
    return _gather(gradient, weight, x.new_empty(x.shape), stride, transposed=True), sums.sum(0).to(
        weight.dtype
    )


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.stride = inputs[2]


depthwise_conv.register_fake(_empty_output)
_gradients.register_fake(
    lambda gradient, x, weight, stride: (x.new_empty(x.shape), weight.new_empty(weight.shape))
)
depthwise_conv.register_autograd(
    lambda ctx, gradient: (*_gradients(gradient, *ctx.saved_tensors, ctx.stride), None), setup_context=_save
)
