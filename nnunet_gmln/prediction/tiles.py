"""Covers a preprocessed volume with tiles, at the places and with the weights that nnU-Net uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Self

import torch
import torch.nn.functional as F
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from torch import Tensor

from nnunet_gmln.prediction.presets import Preset

_MOST_GROWN_VOXELS = 2 * 128**3  # keeps a CPU's pass under 4 GB


@dataclass(frozen=True)
class Tiling:
    shape: tuple[int, ...]
    tile: tuple[int, ...]
    step: float

    @classmethod
    def of(cls, shape: Sequence[int], patch: Sequence[int], multiples: Sequence[int], preset: Preset) -> Self:
        """`multiples` are what the network needs each side of a tile to be divisible by."""
        tile = list(patch)
        for axis, (side, multiple) in enumerate(zip(shape, multiples, strict=True)):
            grown = side + -side % multiple
            fits = prod(tile) // tile[axis] * grown <= _MOST_GROWN_VOXELS
            if fits and patch[axis] < side <= preset.tile_growth * patch[axis]:
                tile[axis] = grown
        return cls(tuple(shape), tuple(tile), preset.tile_step)

    @property
    def _padded_shape(self) -> tuple[int, ...]:
        return tuple(map(max, self.shape, self.tile))

    @property
    def _margins(self) -> list[tuple[int, int]]:
        spare = [padded - side for padded, side in zip(self._padded_shape, self.shape, strict=True)]
        return [(voxels // 2, voxels - voxels // 2) for voxels in spare]

    @property
    def boxes(self) -> list[tuple[slice, ...]]:
        """In the padded volume."""
        starts = product(*compute_steps_for_sliding_window(self._padded_shape, self.tile, self.step))
        return [
            tuple(slice(s, s + side) for s, side in zip(start, self.tile, strict=True)) for start in starts
        ]

    def pad(self, volume: Tensor) -> Tensor:
        return F.pad(volume, [margin for pair in reversed(self._margins) for margin in pair])

    def crop(self, padded: Tensor) -> Tensor:
        inside = (
            slice(first, first + side) for (first, _), side in zip(self._margins, self.shape, strict=True)
        )
        return padded[:, *inside]

    def weights(self, device: torch.device) -> Tensor:
        """How much each voxel of a tile counts where tiles overlap."""
        if self._padded_shape == self.tile:
            return torch.ones(self.tile, device=device)
        return compute_gaussian(self.tile, sigma_scale=1 / 8, value_scaling_factor=10, device=device).float()
