"""The dense 3^3 convolution of a head: some tens of channels in, a few out."""

from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_gmln.architectures.ops.kernels.tiles import (
    TILE_VOXELS,
    TILES_PER_SUM,
    coordinates,
    dot_width,
    load_tile,
    locate,
    store_tile,
    tap_offsets,
    tile_voxels,
)


@triton.jit
def conv_kernel(
    x, taps, y, count, inputs, outputs, depth, height, width,
    VOXELS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    voxels = tile_voxels(tl.program_id(0), VOXELS)
    rows, columns = tl.arange(0, INPUTS), tl.arange(0, OUTPUTS)
    sample, d, h, w = coordinates(voxels, depth, height, width)
    total = tl.zeros((VOXELS, OUTPUTS), tl.float32)
    for tap in range(27):
        along_d, along_h, along_w = tap_offsets(tap)
        read, inside = locate(sample, d + along_d, h + along_h, w + along_w, depth, height, width)
        matrix = load_tile(taps, tap * inputs + rows, rows < inputs, columns, outputs)
        total = tl.dot(load_tile(x, read, inside & (voxels < count), rows, inputs), matrix, total)
    store_tile(y, voxels, voxels < count, columns, outputs, total)


@triton.jit
def weight_gradient_kernel(
    x, gradient, sums, count, inputs, outputs, depth, height, width,
    VOXELS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    part, tap = tl.program_id(0) // 27, tl.program_id(0) % 27
    rows, columns = tl.arange(0, INPUTS), tl.arange(0, OUTPUTS)
    along_d, along_h, along_w = tap_offsets(tap)
    total = tl.zeros((INPUTS, OUTPUTS), tl.float32)
    for tile in range(TILES):
        voxels = tile_voxels(part * TILES + tile, VOXELS)
        sample, d, h, w = coordinates(voxels, depth, height, width)
        read, inside = locate(sample, d + along_d, h + along_h, w + along_w, depth, height, width)
        values = load_tile(x, read, inside & (voxels < count), rows, inputs)
        total = tl.dot(tl.trans(values), load_tile(gradient, voxels, voxels < count, columns, outputs), total)
    store_tile(sums, tl.program_id(0) * inputs + rows, rows < inputs, columns, outputs, total)


def _empty_output(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _convolve(x: Tensor, weight: Tensor) -> Tensor:
    count, (outputs, inputs), y = prod(x.shape[:-1]), weight.shape[:2], _empty_output(x, weight)
    taps = weight.permute(2, 3, 4, 1, 0).to(x.dtype).contiguous()
    conv_kernel[(triton.cdiv(count, TILE_VOXELS),)](
        x.contiguous(),
        taps,
        y,
        count,
        inputs,
        outputs,
        *x.shape[1:4],
        TILE_VOXELS,
        dot_width(inputs),
        dot_width(outputs),
    )
    return y


@torch.library.custom_op("nnunet_gmln::few_output_conv", mutates_args=())
def few_output_conv(x: Tensor, weight: Tensor) -> Tensor:
    return _convolve(x, weight)


@torch.library.custom_op("nnunet_gmln::few_output_conv_backward", mutates_args=())
def _gradients(gradient: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    gradient = gradient.contiguous()
    count, (outputs, inputs) = prod(x.shape[:-1]), weight.shape[:2]
    parts = triton.cdiv(count, TILE_VOXELS * TILES_PER_SUM)
    sums = x.new_empty(parts, 3, 3, 3, inputs, outputs, dtype=torch.float32)
    weight_gradient_kernel[(27 * parts,)](
        x.contiguous(), gradient, sums, count, inputs, outputs, *x.shape[1:4],
        TILE_VOXELS, dot_width(inputs), dot_width(outputs), TILES_PER_SUM,
    )  # fmt: skip
    of_weight = sums.sum(0).permute(4, 3, 0, 1, 2).to(weight.dtype).contiguous()
    return _convolve(gradient, weight.transpose(0, 1).flip(2, 3, 4)), of_weight


few_output_conv.register_fake(_empty_output)
_gradients.register_fake(lambda gradient, x, weight: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
few_output_conv.register_autograd(
    lambda ctx, gradient: _gradients(gradient, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
