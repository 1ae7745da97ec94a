"""A group norm and its ReLU in three launches each way: sums, coefficients, and a pass over the volume.

The arithmetic is that of `ops.normalisation`. The backward pass derives the ReLU's mask from the input.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_gmln.architectures.ops.kernels.tiles import (
    MOST_PARTS,
    load_row,
    load_tile,
    or_placeholder,
    sample_of,
    store_tile,
    tile_channels,
    tile_grid,
    tile_shape,
    tile_voxels,
    voxels_of,
)


@triton.jit
def load_pair(pairs, channels, width):
    """This sample's two rows of [B, 2, C], to broadcast over a tile."""
    first = sample_of(pairs, 2, width)
    return load_row(first, channels, width), load_row(first + width, channels, width)


@triton.jit
def sums_kernel(
    x, gradient, lines, sums, count, width,
    BACKWARD: tl.constexpr, RELU: tl.constexpr, VOXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    parts, channels = tl.num_programs(0), tile_channels(CHANNELS)
    x, gradient = sample_of(x, count, width), sample_of(gradient, count, width)
    if RELU:
        scale, shift = load_pair(lines, channels, width)
    total = tl.zeros((VOXELS, CHANNELS), tl.float32)
    product = tl.zeros((VOXELS, CHANNELS), tl.float32)
    tile = tl.program_id(0)
    while tile * VOXELS < count:
        voxels = tile_voxels(tile, VOXELS)
        values = load_tile(x, voxels, voxels < count, channels, width)
        terms = values
        if BACKWARD:
            terms = load_tile(gradient, voxels, voxels < count, channels, width)
        elif RELU:
            terms = tl.where((voxels < count)[:, None], 1.0, tl.zeros_like(values))
        if RELU:
            terms = tl.where(values * scale + shift <= 0, 0.0, terms)
        total += terms
        product += terms * values
        tile += parts
    row = sample_of(sums, 2 * parts, width) + tl.program_id(0) * 2 * width + channels
    tl.store(row, tl.sum(total, 0), mask=channels < width)
    tl.store(row + width, tl.sum(product, 0), mask=channels < width)


@triton.jit
def group_sums(sums, sample, parts, channels, inside, width, PARTS: tl.constexpr):
    rows = tl.arange(0, PARTS)
    first = sums + ((sample * parts + rows) * 2 * width)[:, None] + channels[None, :]
    mask = (rows < parts)[:, None] & inside[None, :]
    return tl.sum(tl.load(first, mask=mask, other=0.0), 0), tl.sum(
        tl.load(first + width, mask=mask, other=0.0), 0
    )


@triton.jit(do_not_specialize=["parts", "width", "size"])
def coefficients_kernel(
    sums, weight, bias, lines, averages, statistics, parts, width, size, per_voxel, eps,
    PARTS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    group, sample = tl.program_id(0), tl.program_id(1)
    channels, inside = group * size + tl.arange(0, SIZE), tl.arange(0, SIZE) < size
    total, squares = group_sums(sums, sample, parts, channels, inside, width, PARTS)
    mean = tl.sum(total, 0) * per_voxel / size
    variance = tl.sum(squares, 0) * per_voxel / size - mean * mean
    variance = tl.where(variance < 0, 0.0, variance)
    scale = tl.load(weight + channels, mask=inside) / tl.sqrt(variance + eps)
    shift = tl.load(bias + channels, mask=inside) - mean * scale
    tl.store(lines + sample * 2 * width + channels, scale, mask=inside)
    tl.store(lines + (sample * 2 + 1) * width + channels, shift, mask=inside)
    tl.store(averages + sample * width + channels, total * per_voxel, mask=inside)
    pair = statistics + (sample * tl.num_programs(0) + group) * 2
    tl.store(pair, mean)
    tl.store(pair + 1, variance)


@triton.jit(do_not_specialize=["parts", "width", "size"])
def gradient_coefficients_kernel(
    sums, lines, statistics, of_averages, gradient_lines, of_weight, of_bias,
    batch, parts, width, size, per_voxel, eps, OF_AVERAGES: tl.constexpr, PARTS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0)
    channels, inside = group * size + tl.arange(0, SIZE), tl.arange(0, SIZE) < size
    all_of_weight, all_of_bias = tl.zeros((SIZE,), tl.float32), tl.zeros((SIZE,), tl.float32)
    sample = group * 0
    while sample < batch:
        total, products = group_sums(sums, sample, parts, channels, inside, width, PARTS)
        pair = statistics + (sample * tl.num_programs(0) + group) * 2
        mean, precision = tl.load(pair), 1 / tl.sqrt(tl.load(pair + 1) + eps)
        along_z = (products - total * mean) * precision
        scale = tl.load(lines + sample * 2 * width + channels, mask=inside, other=0.0)
        slope = -tl.sum(along_z * scale, 0) * precision * per_voxel / size
        offset = tl.zeros((SIZE,), tl.float32) - tl.sum(total * scale, 0) * per_voxel / size - slope * mean
        if OF_AVERAGES:
            offset += tl.load(of_averages + sample * width + channels, mask=inside) * per_voxel
        row = gradient_lines + sample * 2 * width + channels
        tl.store(row, tl.zeros((SIZE,), tl.float32) + slope, mask=inside)
        tl.store(row + width, offset, mask=inside)
        all_of_weight += along_z
        all_of_bias += total
        sample += 1
    tl.store(of_weight + channels, all_of_weight, mask=inside)
    tl.store(of_bias + channels, all_of_bias, mask=inside)


@triton.jit
def pass_kernel(
    x, gradient, lines, gradient_lines, result, count, width,
    BACKWARD: tl.constexpr, RELU: tl.constexpr, VOXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    voxels, channels = tile_voxels(tl.program_id(0), VOXELS), tile_channels(CHANNELS)
    values = load_tile(sample_of(x, count, width), voxels, voxels < count, channels, width)
    scale, shift = load_pair(lines, channels, width)
    normalised = values * scale + shift
    tile = normalised
    if BACKWARD:
        tile = load_tile(sample_of(gradient, count, width), voxels, voxels < count, channels, width) * scale
    if RELU:
        tile = tl.where(normalised <= 0, 0.0, tile)  # keeps NaN, unlike `maximum`
    if BACKWARD:
        slope, offset = load_pair(gradient_lines, channels, width)
        tile += values * slope + offset
    store_tile(sample_of(result, count, width), voxels, voxels < count, channels, width, tile)


def _group_tile(size: int) -> int:
    return 8 if size <= 8 else max(32, triton.next_power_of_2(size))  # few variants to compile


def _empty_sums(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(len(x), min(MOST_PARTS, tile_grid(x)[0]), 2, x.shape[-1], dtype=torch.float32)


@torch.library.custom_op("nnunet_gmln::norm_sums", mutates_args=())
def partial_sums(x: Tensor, gradient: Tensor | None, relu_lines: Tensor | None) -> Tensor:
    """[B, parts, 2, C]: the sums of some terms, and of their products with x.

    The terms are the gradient, else x. With `relu_lines` only active voxels count, and each counts 1 in place of x.
    """
    sums, width = _empty_sums(x), x.shape[-1]
    sums_kernel[sums.shape[1], *tile_grid(x)[1:]](
        x, or_placeholder(gradient, x), or_placeholder(relu_lines, sums), sums, voxels_of(x), width,
        gradient is not None, relu_lines is not None, *tile_shape(width),
    )  # fmt: skip
    return sums


def _empty_coefficients(
    sums: Tensor, weight: Tensor, bias: Tensor, groups: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    batch, width = len(sums), len(weight)
    return sums.new_empty(batch, 2, width), sums.new_empty(batch, width), sums.new_empty(batch, groups, 2)


@torch.library.custom_op("nnunet_gmln::norm_coefficients", mutates_args=())
def coefficients(
    sums: Tensor, weight: Tensor, bias: Tensor, groups: int, count: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's scale and shift, its average, and each group's mean and variance."""
    results, (batch, parts, _, width) = _empty_coefficients(sums, weight, bias, groups), sums.shape
    size = width // groups
    coefficients_kernel[groups, batch](
        sums, weight.contiguous(), bias.contiguous(), *results, parts, width, size, 1 / count, eps,
        MOST_PARTS, _group_tile(size),
    )  # fmt: skip
    return results


def _empty_gradients(sums: Tensor, lines: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(lines), lines.new_empty(lines.shape[-1]), lines.new_empty(lines.shape[-1])


@torch.library.custom_op("nnunet_gmln::norm_gradient_coefficients", mutates_args=())
def gradient_coefficients(
    sums: Tensor, lines: Tensor, statistics: Tensor, of_averages: Tensor | None, count: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The slope and offset of what the statistics add to x's gradient, and the gradients of weight and bias."""
    results, (batch, parts, _, width) = _empty_gradients(sums, lines), sums.shape
    groups = statistics.shape[1]
    gradient_coefficients_kernel[(groups,)](
        sums, lines, statistics, or_placeholder(of_averages, lines).contiguous(), *results,
        batch, parts, width, width // groups, 1 / count, eps,
        of_averages is not None, MOST_PARTS, _group_tile(width // groups),
    )  # fmt: skip
    return results


@torch.library.custom_op("nnunet_gmln::norm_pass", mutates_args=())
def _pass(
    x: Tensor, gradient: Tensor | None, lines: Tensor, gradient_lines: Tensor | None, relu: bool
) -> Tensor:
    """The norm's result, or the gradient of x."""
    result, width = torch.empty_like(x), x.shape[-1]
    pass_kernel[tile_grid(x)](
        x, or_placeholder(gradient, x), lines, or_placeholder(gradient_lines, lines), result, voxels_of(x), width,
        gradient is not None, relu, *tile_shape(width),
    )  # fmt: skip
    return result


partial_sums.register_fake(_empty_sums)
coefficients.register_fake(_empty_coefficients)
gradient_coefficients.register_fake(_empty_gradients)
_pass.register_fake(lambda x, *_: torch.empty_like(x))


class Normalise(torch.autograd.Function):
    """Takes a contiguous x, and gives the result, each channel's average and each group's variance."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, relu: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.count, ctx.eps, ctx.relu = voxels_of(x), eps, relu
        lines, averages, statistics = coefficients(
            partial_sums(x, None, None), weight, bias, groups, ctx.count, eps
        )
        variances = statistics[..., 1]
        ctx.save_for_backward(x, lines, statistics)
        ctx.mark_non_differentiable(variances)
        ctx.set_materialize_grads(False)
        return _pass(x, None, lines, None, relu), averages, variances

    @staticmethod
    def backward(
        ctx: Any, gradient: Tensor, of_averages: Tensor | None, _: None
    ) -> tuple[Tensor | None, ...]:
        x, lines, statistics = ctx.saved_tensors
        gradient = gradient.contiguous()
        sums = partial_sums(x, gradient, lines if ctx.relu else None)
        gradient_lines, of_weight, of_bias = gradient_coefficients(
            sums, lines, statistics, of_averages, ctx.count, ctx.eps
        )
        return _pass(x, gradient, lines, gradient_lines, ctx.relu), of_weight, of_bias, None, None, None
