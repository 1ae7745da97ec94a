"""Which case a patch comes from, and where in it: the distribution of `nnUNetDataLoader`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator


@dataclass(frozen=True, kw_only=True)
class PatchSampler:
    """Places a `window`, the region that a rotated or scaled `patch` may draw on, around the patch's centre."""

    cases: Sequence[str]
    patch: tuple[int, ...]
    window: tuple[int, ...]
    batch_size: int
    foreground_share: float
    foreground_by_chance: bool = False
    annotated_key: Hashable = None  # with an ignore label: the locations of all labelled voxels

    def draw_case(self, random: Generator) -> str:
        return self.cases[int(random.integers(len(self.cases)))]

    def draw_window(
        self,
        random: Generator,
        position_in_batch: int,
        shape: Sequence[int],
        locations: Mapping[Hashable, np.ndarray],
    ) -> np.ndarray:
        """The window's first corner, which may lie outside the case."""
        size, window = np.array(shape), np.array(self.window)
        overhang = np.maximum(window - self.patch, window - size)
        lowest = -overhang // 2
        candidates = self._candidates(random, position_in_batch, locations)
        if candidates is None:
            return random.integers(lowest, size - window - lowest, endpoint=True)
        return np.maximum(lowest, candidates[random.integers(len(candidates))] - window // 2)

    def _candidates(
        self, random: Generator, position_in_batch: int, locations: Mapping[Hashable, np.ndarray]
    ) -> np.ndarray | None:
        if self.foreground_by_chance:
            on_foreground = random.random() < self.foreground_share
        else:
            on_foreground = position_in_batch >= round(self.batch_size * (1 - self.foreground_share))
        classes = [voxels for key, voxels in locations.items() if key != self.annotated_key]
        if on_foreground and classes:
            return classes[random.integers(len(classes))]
        return locations.get(self.annotated_key)
