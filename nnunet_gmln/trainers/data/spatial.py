"""Cuts a patch from a case, rotated and scaled if so drawn, reading only the voxels that it needs."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

OUTSIDE = -1  # nnU-Net's label for padding, and for what lies outside the normalisation mask

_LABELS_PER_PASS = 8

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Cut:
    """A patch around the centre of a window. `matrix` maps offsets in the patch to offsets in the case."""

    case_shape: tuple[int, ...]
    window_start: np.ndarray
    window: tuple[int, ...]
    patch: tuple[int, ...]
    matrix: np.ndarray | None = None

    @property
    def box(self) -> Box:
        """The voxels to read; never empty, since the patch's centre lies in the case."""
        if self.matrix is None:
            start, stop = self._crop_start, self._crop_start + self.patch
        else:
            reach = np.abs(self.matrix) @ (np.array(self.patch) - 1) / 2
            start = np.maximum(np.floor(self._centre - reach), self.window_start)
            stop = np.minimum(np.floor(self._centre + reach) + 2, self.window_start + self.window)
        bounds = zip(np.maximum(start, 0), np.minimum(stop, self.case_shape), strict=True)
        return tuple(slice(int(first), int(last)) for first, last in bounds)

    @property
    def _crop_start(self) -> np.ndarray:
        return self.window_start + np.array(self.window) // 2 - np.array(self.patch) // 2

    @property
    def _centre(self) -> np.ndarray:
        return self.window_start + (np.array(self.window) - 1) / 2

    def apply(self, image: Tensor, labels: Tensor, label_values: list[int]) -> tuple[Tensor, Tensor]:
        """`image` [C, ...] and `labels` [...] are the case's voxels in `box`. Returns new tensors."""
        box_start = np.array([axis.start for axis in self.box])
        if self.matrix is None:
            offsets = zip(box_start - self._crop_start, labels.shape, strict=True)
            inside = tuple(slice(offset, offset + side) for offset, side in offsets)
            patch = image.new_zeros(len(image), *self.patch, dtype=torch.float32)
            patch_labels = labels.new_full(self.patch, OUTSIDE)
            patch[:, *inside], patch_labels[inside] = image, labels
            return patch, patch_labels
        grid = _grid(self.matrix, self._centre - box_start, self.patch, labels)
        return _sample(image.float(), grid), _sample_labels(labels, label_values, grid)


def _grid(matrix: np.ndarray, centre: np.ndarray, patch: tuple[int, ...], source: Tensor) -> Tensor:
    """For `grid_sample`. Built from Python numbers, since copying an array to a GPU waits for it."""
    d, h, w = (torch.arange(side, device=source.device) - (side - 1) / 2 for side in patch)
    coordinates = []
    for row, middle, side in zip(matrix.tolist(), centre.tolist(), source.shape, strict=True):
        along_d, along_h, along_w = (2 * step / side for step in row)
        plane = (along_d * d + ((2 * middle + 1) / side - 1))[:, None] + along_h * h
        coordinates.append(plane[..., None] + along_w * w)
    return torch.stack(coordinates[::-1], -1)


def _sample(volumes: Tensor, grid: Tensor) -> Tensor:
    # On a CPU, only the batch axis is spread over the cores.
    parts = 1 if volumes.is_cuda else int(np.gcd(len(grid), torch.get_num_threads()))
    sampled = F.grid_sample(
        volumes.expand(parts, *volumes.shape), grid.unflatten(0, (parts, -1)), align_corners=False
    )
    return sampled.transpose(0, 1).flatten(1, 2)


def _sample_labels(labels: Tensor, values: list[int], grid: Tensor) -> Tensor:
    """Each voxel takes the label with the largest interpolated share, as in batchgeneratorsv2."""
    best = labels.new_full(grid.shape[:3], OUTSIDE)
    best_share, outside_share = grid.new_zeros(best.shape), grid.new_ones(best.shape)
    for first in range(0, len(values), _LABELS_PER_PASS):
        group = values[first : first + _LABELS_PER_PASS]
        shares = _sample(torch.stack([labels == value for value in group]).float(), grid)
        for value, share in zip(group, shares, strict=True):
            best.masked_fill_(share > best_share, value)
            best_share = torch.maximum(best_share, share)
            outside_share -= share
    return best.masked_fill_(outside_share > best_share, OUTSIDE)
