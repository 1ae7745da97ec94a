"""Preprocessed cases, kept on the GPU while they fit, then on the host, else read from their files."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from math import prod
from threading import Lock
from typing import Any

import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from torch import Tensor

from nnunet_gmln.trainers.data import memory
from nnunet_gmln.trainers.data.spatial import Box

HOST_BUDGET_VARIABLE = "NNUNET_GMLN_HOST_CACHE_GB"
DEVICE_BUDGET_VARIABLE = "NNUNET_GMLN_DEVICE_CACHE_GB"


@dataclass
class Case:
    name: str
    channels: int
    shape: tuple[int, ...]
    locations: dict[Hashable, np.ndarray]  # [N, 3] voxels of each class that the case has
    voxels: tuple[Tensor, Tensor] | None = None  # image and labels, if cached


class CaseCache:
    """Fills as cases are first drawn, so training starts at once. Safe to use from several threads.

    Cases are drawn uniformly, so nothing is ever evicted: no other choice would be hit more often.
    Images are rounded to `dtype` in every tier, so the data does not depend on the memory there is.
    """

    def __init__(self, dataset: nnUNetBaseDataset, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dataset = dataset
        self._dtype = dtype
        self._cases: dict[str, Case] = {}
        self._case_locks: dict[str, Lock] = defaultdict(Lock)
        self._lock = Lock()
        self._host_budget = memory.configured_budget(HOST_BUDGET_VARIABLE)
        self._device_limit = memory.configured_budget(DEVICE_BUDGET_VARIABLE)
        self._device_budget = 0.0
        self.bytes_on = {"cuda": 0, "cpu": 0}

    def use_spare_device_memory(self) -> None:
        if self.device.type == "cuda":
            self._device_budget = min(self._device_limit, memory.spare_device_bytes(self.device))

    def case(self, name: str) -> Case:
        with self._lock:
            case_lock = self._case_locks[name]
        with case_lock:
            if name not in self._cases:
                self._cases[name] = self._open(name)
            return self._cases[name]

    def read(self, case: Case, box: Box) -> tuple[Tensor, Tensor]:
        """The image [C, ...] and labels [...] in `box`: on the device, or ready to be copied there without waiting."""
        if case.voxels is None:
            stored_image, stored_labels, _, _ = self._dataset.load_case(case.name)
            image, labels = self._decode(stored_image, stored_labels, box)
        else:
            image, labels = case.voxels[0][:, *box], case.voxels[1][box]
        if image.device.type == self.device.type:
            return image, labels
        return _pinned(image), _pinned(labels)

    def clear(self) -> None:
        self._cases.clear()

    def _open(self, name: str) -> Case:
        image, labels, _, properties = self._dataset.load_case(name)
        channels, *shape = image.shape
        index_type = np.min_scalar_type(-max(shape))
        locations = {
            key: np.asarray(voxels)[:, 1:].astype(index_type)
            for key, voxels in properties["class_locations"].items()
            if len(voxels)
        }
        case = Case(name, channels, tuple(shape), locations)
        place = self._reserve(prod(shape) * (channels * self._dtype.itemsize + labels.dtype.itemsize))
        if place is not None:
            whole_image, whole_labels = self._decode(image, labels, (slice(None),) * 3)
            case.voxels = whole_image.to(place), whole_labels.to(place)
        return case

    def _reserve(self, size: int) -> torch.device | None:
        with self._lock:
            if self.bytes_on["cuda"] + size <= self._device_budget:
                place = self.device
            elif self.bytes_on["cpu"] + size <= self._host_budget and size <= memory.spare_host_bytes():
                place = torch.device("cpu")
            else:
                return None
            self.bytes_on[place.type] += size
        return place

    def _decode(self, image: Any, labels: Any, box: Box) -> tuple[Tensor, Tensor]:
        image_array, label_array = (np.require(array[:, *box], requirements="W") for array in (image, labels))
        return torch.from_numpy(image_array).to(self._dtype), torch.from_numpy(label_array)[0]


def _pinned(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
