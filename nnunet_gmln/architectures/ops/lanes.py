"""Several narrow, independent streams of layers, run as one wide stream.

A lane of a few channels would leave vector registers and tensor cores almost empty, and cost a launch for
each layer. So the lanes lie side by side, and on a GPU each holds a block of voxels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from nnunet_gmln.architectures.ops.channelwise import global_average
from nnunet_gmln.architectures.ops.convolution import Activation, as_bias, bias_dtype, blocked_conv, conv
from nnunet_gmln.architectures.ops.depthwise import depthwise_conv
from nnunet_gmln.architectures.ops.folding import identity
from nnunet_gmln.architectures.ops.forms import (
    VECTOR_WIDTH,
    form_for,
    precise_dtype,
    uses_cpu_kernels,
    uses_onednn,
)
from nnunet_gmln.architectures.ops.layout import COLUMN, OCTANT, VOXEL, Block, channels_first, pack
from nnunet_gmln.architectures.ops.memory import is_short_of_memory, new_like, run_again, slabs
from nnunet_gmln.architectures.ops.normalisation import group_norm_and_average


@dataclass(frozen=True)
class Lanes:
    """`values` is [B, blocks along D, H and W, lanes * voxels of a block * channels of a lane].

    Weights have the lanes' outputs one after the other along their first axis. With `lines`, a [B, 2, C] scale
    and shift, the lanes are the ReLU of `values` under that map, which only `mix_lanes` can read.
    """

    values: Tensor
    count: int
    block: Block
    known_average: Tensor | None = None
    lines: Tensor | None = None

    @staticmethod
    def of_channels(x: Tensor) -> "Lanes":
        """One lane for each channel of [B, D, H, W, C]. The sides must be even."""
        block = VOXEL if form_for(x) == "cpu" else OCTANT
        return Lanes(pack(x, block).transpose(-1, -2).flatten(-2).contiguous(), x.shape[-1], block)

    def neighbourhood_sums(self) -> "Lanes":
        """Over each voxel's 3^3, for lanes of one channel."""
        ones = self.values.new_ones(self.count, 1, 3, 3, 3, dtype=precise_dtype(self.values))
        if self.block == VOXEL:
            return Lanes(depthwise_conv(self.values, ones), self.count, VOXEL)
        sums = blocked_conv(self.values, ones, None, self.block, self.block, groups=self.count)
        return Lanes(sums, self.count, self.block)

    def conv_relu(self, weight: Tensor, bias: Tensor) -> "Lanes":
        """A convolution in each lane."""
        return self._conv(weight, bias, "relu")

    def two_convs_relu(self, first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> "Lanes":
        """`conv_relu` with each weight and bias. Where memory is short, the first is made again for the gradient."""

        def both(activation: Activation) -> Lanes:
            return self._conv(*first, "relu", before=second[0])._conv(*second, activation)

        if not is_short_of_memory(self.values):
            return both("relu")
        # With the ReLU outside, the second run stops before the second convolution.
        y = run_again(lambda: both("none"))
        return replace(y, values=y.values.relu())

    def _conv(
        self, weight: Tensor, bias: Tensor, activation: Activation, before: Tensor | None = None
    ) -> "Lanes":
        """If another one follows, `before` is its weight."""
        block = result_block = self.block
        if self.block != OCTANT:
            # A CPU reads single voxels fastest, but is slow to give their gradients from columns.
            stays = before is not None and _wants_columns(before) and torch.is_grad_enabled()
            block = COLUMN if stays or _wants_columns(weight) else VOXEL
            result_block = COLUMN if stays else VOXEL
        fused = activation if block == result_block else "none"  # the gradient needs its result
        values = blocked_conv(
            self.values, weight, bias, self.block, block, groups=self.count, activation=fused
        )
        if block != result_block:
            by_voxel = values.unflatten(-1, (self.count, *block, -1)).permute(0, 1, 5, 2, 6, 3, 7, 4, 8)
            sides = (side * voxels for side, voxels in zip(values.shape[1:4], block, strict=True))
            values = by_voxel.reshape(len(values), *sides, -1)
            values = values if activation == "none" else values.relu_()
        return Lanes(values, self.count, result_block)

    def with_norm_relu(self, weight: Tensor, bias: Tensor, eps: float) -> tuple["Lanes", "Lanes"]:
        """These lanes, and the ReLU of a GroupNorm in which each lane of four channels is one group."""
        scale, shift = (as_bias(p, p.dtype, prod(self.block), self.count) for p in (weight, bias))
        assert scale is not None and shift is not None
        if form_for(self.values) == "triton":
            from nnunet_gmln.architectures.ops.kernels.lanes import Statistics

            values, lines, before, after = Statistics.apply(
                self.values.contiguous(), scale, shift, self.count, eps
            )
            same = replace(self, values=values, known_average=before)
            return same, replace(same, known_average=after, lines=lines)
        values, before = group_norm_and_average(self.values, scale, shift, self.count, eps, relu=True)
        return replace(self, known_average=before), Lanes(values, self.count, self.block)

    def average(self) -> Tensor:
        """[B, lanes, channels]."""
        averages = global_average(self.values) if self.known_average is None else self.known_average
        return averages.unflatten(1, (self.count, prod(self.block), -1)).mean(2)


def _wants_columns(weight: Tensor) -> bool:
    """A block-diagonal kernel on single voxels needs no reordering, which outweighs some waste."""
    return weight.shape[-1] > 3 or (weight[0].numel() > 8 * VECTOR_WIDTH and not torch.is_grad_enabled())


def mix_lanes(volumes: Sequence[Lanes], matrix: Tensor, bias: Tensor) -> Tensor:
    """A 1x1x1 convolution of all lanes of all volumes, with other weights for each sample.

    `matrix` is [B, out, lanes, volumes * channels], `bias` is [B, out], and the result is [B, D, H, W, out],
    or packed if the lanes are. Volumes with `lines` must come after the four that they were made from.
    """
    first, block = volumes[0].values, volumes[0].block
    outputs, phases = matrix.shape[1], prod(block)
    by_volume = matrix.unflatten(-1, (len(volumes), -1)).permute(3, 0, 1, 2, 4)
    if lines := [volume.lines for volume in volumes if volume.lines is not None]:
        from nnunet_gmln.architectures.ops.kernels.lanes import Mix

        stored = [volume.values for volume in volumes if volume.lines is None]
        return Mix.apply(by_volume.flatten(3).mT, bias, torch.stack(lines), *stored)
    # The same map for each voxel of a block is a block-diagonal one: [volumes, B, phases * out, all channels].
    diagonal = identity(phases, matrix.device, matrix.dtype)[:, None, None, :, None]
    weights = (by_volume[:, :, None, :, :, None] * diagonal).flatten(4).flatten(2, 3).to(first.dtype)
    mixed = _Mix.apply(weights, bias.repeat(1, phases), *(volume.values for volume in volumes))
    return mixed if block == VOXEL else mixed.unflatten(-1, (phases, outputs))


class _Mix(torch.autograd.Function):
    """Each volume's gradient gets memory of its own, to which autograd can then add others in place."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, offsets: Tensor, *volumes: Tensor) -> Tensor:
        ctx.save_for_backward(weights, *volumes)
        mix = _mix_by_onednn if uses_onednn(volumes[0]) else _mix_by_slice
        return mix(volumes, weights, offsets.to(bias_dtype(volumes[0]))).reshape(*volumes[0].shape[:4], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights, *volumes = ctx.saved_tensors
        gradient, (batch, depth) = gradient.contiguous(), gradient.shape[:2]
        of_weights = torch.stack([_slices(gradient).mT @ _slices(volume) for volume in volumes])
        of_volumes = [
            _product_like(volume, _slices(gradient), matrices) if is_wanted else None
            for volume, matrices, is_wanted in zip(
                volumes, _by_slice(weights, depth), ctx.needs_input_grad[2:], strict=True
            )
        ]
        of_offsets = global_average(gradient) * prod(gradient.shape[1:4])
        return of_weights.unflatten(1, (batch, depth)).sum(2), of_offsets, *of_volumes


def _slices(volume: Tensor) -> Tensor:
    """A product for each slice: a matrix's gradient is otherwise one long sum that occupies few cores."""
    return volume.flatten(2, 3).flatten(0, 1)


def _product_like(volume: Tensor, slices: Tensor, matrices: Tensor) -> Tensor:
    if not uses_cpu_kernels(volume):
        return torch.ops.aten._unsafe_view(slices.bmm(matrices), volume.shape)
    product = new_like(volume)
    torch.bmm(slices, matrices, out=_slices(product))
    return product


def _by_slice(weights: Tensor, depth: int) -> Tensor:
    return weights[:, :, None].expand(-1, -1, depth, -1, -1).flatten(1, 2)


def _mix_by_slice(volumes: Sequence[Tensor], weights: Tensor, offsets: Tensor) -> Tensor:
    depth = volumes[0].shape[1]
    first, *others = zip(map(_slices, volumes), _by_slice(weights, depth).mT, strict=True)
    mixed = torch.baddbmm(offsets[:, None].expand(-1, depth, -1).flatten(0, 1)[:, None], *first)
    for slices, matrices in others:
        mixed.baddbmm_(slices, matrices)
    return mixed


def _mix_by_onednn(volumes: Sequence[Tensor], weights: Tensor, offsets: Tensor) -> Tensor:
    """Slab by slab, so that the sum stays in the cache."""
    mixed = new_like(volumes[0][..., :1].expand(-1, -1, -1, -1, offsets.shape[1]))
    for sample, offset in enumerate(offsets):
        kernel, *other_kernels = weights[:, sample, ..., None, None, None]
        for slab in slabs(mixed[:1]):
            result, first, *others = (volume[sample, None][slab] for volume in (mixed, *volumes))
            result.copy_(conv(first, kernel, offset))
            for values, other_kernel in zip(others, other_kernels, strict=True):
                torch.ops.mkldnn._convolution_pointwise_.binary(
                    channels_first(result), channels_first(values), other_kernel, None,
                    (0, 0, 0), (1, 1, 1), (1, 1, 1), 1, "add", 1.0, None, [], None,
                )  # fmt: skip
    return mixed
