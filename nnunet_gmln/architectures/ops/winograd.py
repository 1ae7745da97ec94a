"""Winograd's F(4, 3) along D: four slices of a 3^3 convolution from six 3x3 convolutions, in place of twelve.

Slices and taps are read as polynomials, which are multiplied at 0, 1, -1, 2, -2 and infinity (Lavin and Gray, 2016).
The result differs from a direct one by about 2e-6 of its size, so it is for single precision only.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_gmln.architectures.ops.layout import channels_first, channels_last
from nnunet_gmln.architectures.ops.memory import new_like, slabs
from nnunet_gmln.architectures.ops.weight_cache import once_per_weights

_OF_SLICES = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_OF_TAPS_IN_24THS = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))

_WIDE, _LARGE_SLICE = 14, 32**2


def repays_winograd(x: Tensor, weight: Tensor, padding: int) -> bool:
    """The arithmetic that it saves grows with inputs * outputs, and its passes over memory with their sum."""
    outputs, inputs, *taps = weight.shape
    is_large = inputs * outputs >= _WIDE * (inputs + outputs) and x.shape[2] * x.shape[3] >= _LARGE_SLICE
    return is_large and taps == [3, 3, 3] and (x.shape[1] + 2 * padding) % 4 == 2


def winograd_conv(x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...]) -> Tensor:
    """[B, D, H, W, C] through oneDNN, at stride 1. The result's depth must be a multiple of 4. Not differentiable."""
    sides = (side + 2 * amount - 2 for side, amount in zip(x.shape[1:4], padding, strict=True))
    y = new_like(x.new_empty(1).expand(len(x), *sides, len(weight)))
    kernels = _kernels(weight)
    biases = None, bias, None, None, None, None  # the point 1 goes into each slice once
    for sample, result in zip(x, y.unflatten(1, (-1, 4)), strict=True):
        for _, slab in slabs(result[None]):
            fours = result[slab]
            points = _at_points(sample, 4 * slab.start - padding[0], len(fours))
            _interpolate_(fours, *map(partial(_in_each_slice, padding=padding), points, kernels, biases))
    return y


def _in_each_slice(x: Tensor, kernel: Tensor, bias: Tensor | None, padding: tuple[int, ...]) -> Tensor:
    volume, ones = channels_first(x[None]), (1, 1, 1)
    return channels_last(torch.mkldnn_convolution(volume, kernel, bias, (0, *padding[1:]), ones, ones, 1))[0]


@once_per_weights
def _kernels(weight: Tensor) -> list[Tensor]:
    at_points = torch.einsum("pd,oidhw->poihw", weight.new_tensor(_OF_TAPS_IN_24THS) / 24, weight).float()
    return [kernel[:, :, None].contiguous(memory_format=torch.channels_last_3d) for kernel in at_points]


def _at_points(sample: Tensor, start: int, count: int) -> Tensor:
    """[6, count, H, W, C] for `count` windows of six slices, four apart. Beyond the sample there are zeros."""
    stop = start + 4 * count + 2
    slices, padding = sample[max(start, 0) : stop].flatten(1), (max(-start, 0), max(stop - len(sample), 0))
    windows = (F.pad(slices, (0, 0, *padding)) if any(padding) else slices).unfold(0, 6, 4).mT
    points, matrix = sample.new_empty(6, count, *sample.shape[1:]), sample.new_tensor(_OF_SLICES)
    for window, point in zip(windows, points.flatten(2).unbind(1), strict=True):
        torch.mm(matrix, window, out=point)
    return points


def _interpolate_(fours: Tensor, *products: Tensor) -> None:
    """Slice k of each four is the sum of point^k * product, written out to spare passes."""
    zero, one, minus_one, two, minus_two, infinity = products
    even_1, odd_1 = one + minus_one, one.sub_(minus_one)
    even_2, odd_2 = torch.add(two, minus_two, out=minus_one), two.sub_(minus_two)
    torch.add(zero.add_(even_1), even_2, out=fours[:, 0])
    torch.add(odd_1, odd_2, alpha=2, out=fours[:, 1])
    torch.add(even_1, even_2, alpha=4, out=fours[:, 2])
    torch.add(infinity.add_(odd_1), odd_2, alpha=8, out=fours[:, 3])
