"""Preprocessed cases, kept on the GPU while they fit, then on the host, else read from their files."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from math import inf, prod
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

_DEVICE_SLACK = memory.GB  # between taking memory and giving it back


@dataclass
class Case:
    name: str
    channels: int
    shape: tuple[int, ...]
    locations: dict[Hashable, np.ndarray]  # [N, 3] voxels of each class that the case has
    voxels: tuple[Tensor, Tensor] | None = None  # image and labels, if cached

    @property
    def cached_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.voxels or ())


class CaseCache:
    """Fills as cases are first drawn, so training starts at once. Safe to use from several threads.

    Cases are drawn uniformly, so none replaces another. The GPU's share shrinks when others need the room.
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
        self._may_use_device = False
        self.bytes_on = {"cuda": 0, "cpu": 0}
        self.most_bytes = 0  # that were ever on the training device

    def share_device(self) -> None:
        """Call this after each step, once the step has taken the memory that it needs."""
        self._may_use_device = self.device.type == "cuda"
        if self.bytes_on["cuda"] and (spare := self._spare_device_bytes()) < 0:
            self.free_device_memory(-spare)

    def free_device_memory(self, wanted: float = inf) -> bool:
        """Whether there was any to free. The cases that go are read again when they are drawn."""
        freed = 0
        with self._lock:
            for case in list(self._cases.values()):
                if freed < wanted and case.voxels is not None and case.voxels[0].is_cuda:
                    freed += case.cached_bytes
                    case.voxels = None
                    del self._cases[case.name]
            self.bytes_on["cuda"] -= freed
        if freed:
            torch.cuda.empty_cache()
        return freed > 0

    def case(self, name: str) -> Case:
        with self._lock:
            case_lock = self._case_locks[name]
        with case_lock:
            if (case := self._cases.get(name)) is None:
                case = self._cases[name] = self._open(name)
            return case

    def read(self, case: Case, box: Box) -> tuple[Tensor, Tensor]:
        """The image [C, ...] and labels [...] in `box`: on the device, or ready to be copied there without waiting."""
        if (voxels := case.voxels) is None:
            stored_image, stored_labels, _, _ = self._dataset.load_case(case.name)
            image, labels = self._decode(stored_image, stored_labels, box)
        else:
            image, labels = voxels[0][:, *box], voxels[1][box]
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
        size = prod(shape) * (channels * self._dtype.itemsize + labels.dtype.itemsize)
        if (place := self._reserve(size)) is not None:
            whole_image, whole_labels = self._decode(image, labels, (slice(None),) * 3)
            try:
                case.voxels = whole_image.to(place), whole_labels.to(place)
            except torch.OutOfMemoryError:  # another run was quicker
                with self._lock:
                    self.bytes_on[place.type] -= size
        return case

    def _reserve(self, size: int) -> torch.device | None:
        with self._lock:
            is_allowed = self._may_use_device and self.bytes_on["cuda"] + size <= self._device_limit
            if is_allowed and size + _DEVICE_SLACK <= self._spare_device_bytes():
                place = self.device
            elif self.bytes_on["cpu"] + size <= self._host_budget and size <= memory.spare_host_bytes():
                place = torch.device("cpu")
            else:
                return None
            self.bytes_on[place.type] += size
            self.most_bytes = max(self.most_bytes, self.bytes_on[self.device.type])
        return place

    def _spare_device_bytes(self) -> float:
        return memory.spare_device_bytes(self.device, self.bytes_on["cuda"])

    def _decode(self, image: Any, labels: Any, box: Box) -> tuple[Tensor, Tensor]:
        image_array, label_array = (np.require(array[:, *box], requirements="W") for array in (image, labels))
        return torch.from_numpy(image_array).to(self._dtype), torch.from_numpy(label_array)[0]


def _pinned(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
