"""Covers a preprocessed volume with tiles, at the places and with the weights that nnU-Net uses."""

from dataclasses import dataclass
from itertools import compress, product

import numpy as np
import torch
import torch.nn.functional as F
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from scipy.optimize import LinearConstraint, milp
from scipy.sparse import csr_array, kron
from torch import Tensor

Box = tuple[slice, ...]

_STEP = 0.5


@dataclass(frozen=True)
class Tiling:
    """Boxes lie in the padded volume."""

    shape: tuple[int, ...]
    tile: tuple[int, ...]

    @property
    def _padded_shape(self) -> tuple[int, ...]:
        return tuple(map(max, self.shape, self.tile))

    @property
    def _margins(self) -> list[tuple[int, int]]:
        spare = [padded - side for padded, side in zip(self._padded_shape, self.shape, strict=True)]
        return [(voxels // 2, voxels - voxels // 2) for voxels in spare]

    @property
    def _starts(self) -> list[list[int]]:
        return compute_steps_for_sliding_window(self._padded_shape, self.tile, _STEP)

    def all_boxes(self) -> list[Box]:
        by_axis = (
            [slice(s, s + side) for s in starts] for starts, side in zip(self._starts, self.tile, strict=True)
        )
        return list(product(*by_axis))

    def fewest_boxes(self, needed: Tensor) -> list[Box]:
        """A smallest set of boxes that holds every voxel of the mask `needed`; of those, the fullest.

        A brain slightly larger than the patch gets eight tiles for the sake of its bounding box's empty corners.
        """
        # The tiles' faces divide the volume into cells, each wholly inside or outside of any tile.
        voxels, holds = self.pad(needed).numpy(), csr_array([[1.0]])  # holds is [cells, boxes]
        for axis, (starts, side) in enumerate(zip(map(np.array, self._starts), self.tile, strict=True)):
            cells = np.union1d(starts, starts + side)[:-1, None]
            voxels = np.add.reduceat(voxels, cells[:, 0], axis, dtype=np.int32)
            holds = kron(holds, (starts <= cells) & (cells < starts + side), format="csr")
        fullness = voxels.ravel() @ holds / max(1, voxels.sum())
        costs = 1 - fullness / (len(fullness) + 1)
        cover = LinearConstraint(holds, lb=voxels.ravel() > 0)
        chosen = milp(costs, constraints=cover, integrality=1, bounds=(0, 1), options={"node_limit": 100}).x
        return self.all_boxes() if chosen is None else list(compress(self.all_boxes(), chosen > 0.5))

    def pad(self, volume: Tensor) -> Tensor:
        return F.pad(volume, [margin for pair in reversed(self._margins) for margin in pair])

    def crop(self, padded: Tensor) -> Tensor:
        inside = (
            slice(first, first + side) for (first, _), side in zip(self._margins, self.shape, strict=True)
        )
        return padded[:, *inside]

    def weights(self, device: torch.device) -> Tensor:
        """How much each voxel of a tile counts where tiles overlap."""
        return compute_gaussian(self.tile, sigma_scale=1 / 8, value_scaling_factor=10, device=device).float()
