"""Covers a preprocessed volume with tiles, at the places and with the weights that nnU-Net uses."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress, product

import numpy as np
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


class TiledCase:
    """An image under some of a tiling's boxes. What none of them covers gets the logits `background`."""

    def __init__(self, tiling: Tiling, boxes: list[Box], image: Tensor, background: Tensor) -> None:
        self._tiling, self._boxes, self._image = tiling, boxes, tiling.pad(image)
        self._weights = compute_gaussian(
            tiling.tile, sigma_scale=1 / 8, value_scaling_factor=10, device=image.device
        ).float()
        total_weight = image.new_zeros(self._image.shape[1:])
        for box in boxes:
            total_weight[box] += self._weights
        self._background, self._is_bare = background, total_weight == 0
        self._total_weight = total_weight.add_(self._is_bare)

    def blend(self, predict: Callable[[Tensor], Tensor]) -> Tensor:
        """The logits of the whole image, on its device, from those of each tile."""
        logits = self._background.where(self._is_bare, 0)
        for box in self._boxes:
            logits[:, *box].addcmul_(predict(self._image[:, *box]).to(logits.device), self._weights)
        return self._tiling.crop(logits.div_(self._total_weight))
