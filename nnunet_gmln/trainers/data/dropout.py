"""Drops channels at random, so that a model learns to do without a sequence."""

from numpy.random import Generator
from torch import Tensor


def drop_channels(images: Tensor, share: float, random: Generator) -> None:
    """Zeroes some channels, never all, in this share of the patches [B, C, D, H, W]. Each count is as likely.

    The host draws, so nothing waits for the device.
    """
    channels = images.shape[1]
    for image in images:
        if random.random() < share:
            for channel in random.permutation(channels)[: random.integers(1, channels)].tolist():
                image[channel].zero_()
