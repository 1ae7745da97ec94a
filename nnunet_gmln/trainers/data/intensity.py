"""batchgeneratorsv2's intensity transforms, in place on one channel [D, H, W], with their parameters given."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_EPSILON = 1e-7


def add_noise(channel: Tensor, *, deviation: float, seed: int) -> None:
    generator = torch.Generator(channel.device).manual_seed(seed)
    channel.add_(torch.randn(channel.shape, generator=generator, device=channel.device), alpha=deviation)


def blur(channel: Tensor, *, sigmas: Sequence[float]) -> None:
    for axis, sigma in enumerate(sigmas):
        radius = min(int(3 * sigma + 0.25), channel.shape[axis] - 1)
        taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        padding = [0] * 6
        padding[4 - 2 * axis : 6 - 2 * axis] = radius, radius
        padded = F.pad(channel[None], padding, mode="reflect")[0]
        channel.zero_()
        for start, tap in enumerate((taps / taps.sum()).tolist()):
            channel.add_(padded.narrow(axis, start, channel.shape[axis]), alpha=tap)


def brighten(channel: Tensor, *, factor: float) -> None:
    channel.mul_(factor)


def stretch_contrast(channel: Tensor, *, factor: float) -> None:
    mean, (lowest, highest) = channel.mean(), channel.aminmax()
    channel.sub_(mean).mul_(factor).add_(mean).clamp_(lowest, highest)


def lower_resolution(channel: Tensor, *, scales: Sequence[float]) -> None:
    size = [max(1, round(side * scale)) for side, scale in zip(channel.shape, scales, strict=True)]
    coarse = F.interpolate(channel[None, None], size, mode="nearest-exact")
    channel.copy_(F.interpolate(coarse, channel.shape, mode="trilinear")[0, 0])


def apply_gamma(channel: Tensor, *, gamma: float, inverted: bool) -> None:
    """Keeps the channel's mean and standard deviation."""
    mean, deviation = _mean_and_deviation(channel)
    lowest, highest = channel.aminmax()
    sign = -1 if inverted else 1
    span = highest - lowest
    channel.sub_(highest if inverted else lowest).div_(sign * span.clamp(min=_EPSILON)).pow_(gamma).mul_(
        sign * span
    )
    new_mean, new_deviation = _mean_and_deviation(channel)
    channel.sub_(new_mean).mul_(deviation / new_deviation.clamp(min=_EPSILON)).add_(mean)


def _mean_and_deviation(channel: Tensor) -> tuple[Tensor, Tensor]:
    mean = channel.mean()
    return mean, (channel - mean).square_().mean().sqrt()  # several times faster than `std` on a CPU
