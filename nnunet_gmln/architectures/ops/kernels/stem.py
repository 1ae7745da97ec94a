"""Per-sample mixing of equally wide volumes, without their concatenation: the bulk of a multi-modal stem."""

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
    dot_width,
    load_tile,
    store_tile,
    tile_voxels,
)


@triton.jit
def mix_kernel(
    volumes, matrix, bias, y, count, inputs, outputs,
    VOLUMES: tl.constexpr, VOXELS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    voxels, sample = tile_voxels(tl.program_id(0), VOXELS), tl.program_id(1).to(tl.int64)
    rows, columns = tl.arange(0, INPUTS), tl.arange(0, OUTPUTS)
    total = tl.zeros((VOXELS, OUTPUTS), tl.float32)
    total += tl.load(bias + sample * outputs + columns, mask=columns < outputs, other=0.0)[None, :]
    for index in tl.static_range(VOLUMES):
        block = load_tile(matrix, (sample * VOLUMES + index) * inputs + rows, rows < inputs, columns, outputs)
        total = tl.dot(
            load_tile(volumes[index], sample * count + voxels, voxels < count, rows, inputs), block, total
        )
    store_tile(y, sample * count + voxels, voxels < count, columns, outputs, total)


@triton.jit
def gradients_kernel(
    gradient, volume, block, of_volume, sums, count, inputs, outputs,
    VOXELS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    part, sample = tl.program_id(0), tl.program_id(1).to(tl.int64)
    rows, columns = tl.arange(0, INPUTS), tl.arange(0, OUTPUTS)
    backwards = tl.trans(load_tile(block, sample * inputs + rows, rows < inputs, columns, outputs))
    total = tl.zeros((INPUTS, OUTPUTS), tl.float32)
    for tile in range(TILES):
        voxels = tile_voxels(part * TILES + tile, VOXELS)
        at, inside = sample * count + voxels, voxels < count
        incoming = load_tile(gradient, at, inside, columns, outputs)
        store_tile(of_volume, at, inside, rows, inputs, tl.dot(incoming, backwards))
        total = tl.dot(tl.trans(load_tile(volume, at, inside, rows, inputs)), incoming, total)
    store_tile(
        sums, (sample * tl.num_programs(0) + part) * inputs + rows, rows < inputs, columns, outputs, total
    )


def _empty_output(volumes: list[Tensor], matrix: Tensor, bias: Tensor) -> Tensor:
    return volumes[0].new_empty(*volumes[0].shape[:-1], matrix.shape[-1])


@torch.library.custom_op("nnunet_gmln::mix_per_sample", mutates_args=())
def mix_per_sample(volumes: list[Tensor], matrix: Tensor, bias: Tensor) -> Tensor:
    """`matrix` is [B, in, out]."""
    y = _empty_output(volumes, matrix, bias)
    count, inputs, outputs = prod(y.shape[1:-1]), volumes[0].shape[-1], y.shape[-1]
    mix_kernel[triton.cdiv(count, TILE_VOXELS), len(y)](
        tuple(volume.contiguous() for volume in volumes), matrix.contiguous(), bias.contiguous(), y,
        count, inputs, outputs, len(volumes), TILE_VOXELS, dot_width(inputs), dot_width(outputs),
    )  # fmt: skip
    return y


@torch.library.custom_op("nnunet_gmln::mix_per_sample_backward", mutates_args=())
def _gradients(gradient: Tensor, volume: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
    count, (batch, inputs, outputs) = prod(volume.shape[1:-1]), block.shape
    parts = triton.cdiv(count, TILE_VOXELS * TILES_PER_SUM)
    of_volume, sums = (
        volume.new_empty(volume.shape),
        block.new_empty(batch, parts, inputs, outputs, dtype=torch.float32),
    )
    gradients_kernel[parts, batch](
        gradient.contiguous(), volume.contiguous(), block.contiguous(), of_volume, sums, count, inputs, outputs,
        TILE_VOXELS, dot_width(inputs), dot_width(outputs), TILES_PER_SUM,
    )  # fmt: skip
    return of_volume, sums.sum(1).to(block.dtype)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1], *inputs[0])


def _backward(ctx: Any, gradient: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
    matrix, *volumes = ctx.saved_tensors
    gradient = gradient.contiguous()
    pairs = [_gradients(gradient, *pair) for pair in zip(volumes, matrix.chunk(len(volumes), 1), strict=True)]
    return [pair[0] for pair in pairs], torch.cat([pair[1] for pair in pairs], 1), gradient.sum((1, 2, 3))


mix_per_sample.register_fake(_empty_output)
_gradients.register_fake(
    lambda gradient, volume, block: (volume.new_empty(volume.shape), block.new_empty(block.shape))
)
mix_per_sample.register_autograd(_backward, setup_context=_save)
