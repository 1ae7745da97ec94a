"""Draws nnU-Net's default augmentation. Drawing is cheap and happens on the host; applying happens on the device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import radians

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation
from torch import Tensor

from nnunet_gmln.trainers.data import intensity

ChannelChange = tuple[int, Callable[[Tensor], None]]
# Takes and returns a patch [C, D, H, W] and its labels [D, H, W], which are -1 outside the scan's mask.
DeviceTransform = Callable[[Tensor, Tensor, Generator], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Drawn:
    """The augmentation of one patch. `matrix` is applied while the patch is cut."""

    matrix: np.ndarray | None = None
    changes: tuple[ChannelChange, ...] = ()
    mirrored_axes: tuple[int, ...] = ()
    masked_channels: tuple[int, ...] = ()
    transforms: tuple[DeviceTransform, ...] = ()
    seed: int = 0  # of `transforms`

    def apply(self, image: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        for channel, change in self.changes:
            change(image[channel])
        if self.masked_channels:
            outside = labels < 0
            for channel in self.masked_channels:
                image[channel].masked_fill_(outside, 0)
        if self.mirrored_axes:
            image, labels = (
                image.flip([axis + 1 for axis in self.mirrored_axes]),
                labels.flip(self.mirrored_axes),
            )
        for index, transform in enumerate(self.transforms):
            image, labels = transform(image, labels, np.random.default_rng([self.seed, index]))
        return image, labels


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    mirror_axes: tuple[int, ...]
    rotation: tuple[float, float]
    in_plane: bool = False  # for very anisotropic patches: the first axis is never rotated or resampled
    masked_channels: tuple[int, ...] = ()
    rotation_chance: float = 0.2
    scaling_chance: float = 0.2
    changes_intensities: bool = True
    transforms: tuple[DeviceTransform, ...] = ()

    def with_mirroring_and_small_rotations_only(self) -> "Augmentation":
        """The HMNet paper's augmentation."""
        rotation = (radians(-10), radians(10))
        return replace(
            self, rotation=rotation, rotation_chance=1, scaling_chance=0, changes_intensities=False
        )

    def draw(self, random: Generator, channels: int) -> Drawn:
        return Drawn(
            self._draw_matrix(random),
            tuple(self._draw_changes(random, channels)) if self.changes_intensities else (),
            tuple(axis for axis in self.mirror_axes if random.random() < 0.5),
            self.masked_channels,
            self.transforms,
            int(random.integers(2**63)),
        )

    def _draw_matrix(self, random: Generator) -> np.ndarray | None:
        rotates, scales = random.random(2) < (self.rotation_chance, self.scaling_chance)
        if not (rotates or scales):
            return None
        angles = random.uniform(*self.rotation, size=3) if rotates else np.zeros(3)
        if self.in_plane:
            angles[1:] = 0
        return Rotation.from_euler("xyz", angles).as_matrix() * self._by_axis(
            random.uniform(0.7, 1.4) if scales else 1
        )

    def _by_axis(self, scale: float) -> tuple[float, float, float]:
        return (1 if self.in_plane else scale, scale, scale)

    def _draw_changes(self, random: Generator, channels: int) -> Iterator[ChannelChange]:
        def chosen(chance: float, chance_per_channel: float = 1) -> list[int]:
            if random.random() >= chance:
                return []
            return np.flatnonzero(random.random(channels) < chance_per_channel).tolist()

        def around_one(lowest: float, highest: float) -> float:
            return random.uniform(lowest, 1) if random.random() < 0.5 else random.uniform(1, highest)

        deviation = random.uniform(0, 0.1)
        for channel in chosen(0.1):
            yield channel, partial(intensity.add_noise, deviation=deviation, seed=int(random.integers(2**63)))
        for channel in chosen(0.2, 0.5):
            yield channel, partial(intensity.blur, sigmas=random.uniform(0.5, 1, 3).tolist())
        for channel in chosen(0.15):
            yield channel, partial(intensity.brighten, factor=around_one(0.75, 1.25))
        for channel in chosen(0.15):
            yield channel, partial(intensity.stretch_contrast, factor=around_one(0.75, 1.25))
        for channel in chosen(0.25, 0.5):
            yield channel, partial(intensity.lower_resolution, scales=self._by_axis(random.uniform(0.5, 1)))
        for chance, inverted in ((0.1, True), (0.3, False)):
            for channel in chosen(chance):
                yield channel, partial(intensity.apply_gamma, gamma=around_one(0.7, 1.5), inverted=inverted)
