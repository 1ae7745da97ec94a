"""An endless stream of batches. Threads draw and read ahead; the device cuts and augments."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnunet_gmln.runtime.threads import use_one_thread
from nnunet_gmln.trainers.data.augmentation import Augmentation, Drawn
from nnunet_gmln.trainers.data.cache import CaseCache
from nnunet_gmln.trainers.data.sampling import PatchSampler
from nnunet_gmln.trainers.data.spatial import Cut
from nnunet_gmln.trainers.data.targets import Targets

_READERS = {"cuda": 8, "cpu": 1}  # on a CPU, the cores are the network's


class _Sample(NamedTuple):
    case: str
    cut: Cut
    augmentation: Drawn
    image: Tensor
    labels: Tensor


class DeviceLoader:
    """Yields batches like nnU-Net's loader. Each patch is a pure function of the seed and its index."""

    def __init__(
        self, cache: CaseCache, sampler: PatchSampler, augmentation: Augmentation | None, targets: Targets
    ) -> None:
        self.cache, self._sampler, self._augmentation, self._targets = cache, sampler, augmentation, targets
        readers = _READERS[cache.device.type]
        # Pinning memory in a new thread would otherwise open a context on GPU 0.
        prepare = (
            (lambda: torch.cuda.set_device(cache.device)) if cache.device.type == "cuda" else use_one_thread
        )
        self._readers = ThreadPoolExecutor(readers, initializer=prepare)
        self._ahead = sampler.batch_size + 2 * readers
        self._pending: deque[Future[_Sample]] = deque()
        self._seed: Sequence[int] = (0,)
        self._indices = count()

    def start(self, seed: Sequence[int], first_batch: int = 0) -> None:
        self._seed, self._indices = seed, count(first_batch * self._sampler.batch_size)
        self._pending.clear()
        self._read_ahead()

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._pending.clear()

    def __iter__(self) -> "DeviceLoader":
        return self

    def __next__(self) -> dict[str, Any]:
        self._read_ahead()
        samples = [self._pending.popleft().result() for _ in range(self._sampler.batch_size)]
        images, labels = zip(*map(self._finish, samples), strict=True)
        return {
            "data": torch.stack(images),
            "target": self._targets(torch.stack(labels)[:, None]),
            "keys": [sample.case for sample in samples],
        }

    def _read_ahead(self) -> None:
        while len(self._pending) < self._ahead:
            self._pending.append(self._readers.submit(self._read, next(self._indices)))

    def _read(self, index: int) -> _Sample:
        random, sampler = np.random.default_rng([*self._seed, index]), self._sampler
        case = self.cache.case(sampler.draw_case(random))
        start = sampler.draw_window(random, index % sampler.batch_size, case.shape, case.locations)
        drawn = Drawn() if self._augmentation is None else self._augmentation.draw(random, case.channels)
        cut = Cut(case.shape, start, sampler.window, sampler.patch, drawn.matrix)
        return _Sample(case.name, cut, drawn, *self.cache.read(case, cut.box))

    def _finish(self, sample: _Sample) -> tuple[Tensor, Tensor]:
        image, labels = (
            tensor.to(self.cache.device, non_blocking=True) for tensor in (sample.image, sample.labels)
        )
        return sample.augmentation.apply(*sample.cut.apply(image, labels, self._targets.label_values))
