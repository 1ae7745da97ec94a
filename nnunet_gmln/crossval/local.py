"""Trains folds on this machine's GPUs or cores."""

import os
from collections.abc import Sequence

from filelock import BaseFileLock

from nnunet_gmln.crossval.jobs import Job
from nnunet_gmln.crossval.processes import Worker, share_of_cores
from nnunet_gmln.errors import InputError
from nnunet_gmln.processes import usable_cores


class Local:
    seconds_between_looks = 0.5

    def __init__(self, device: str, at_once: int | None, jobs: int) -> None:
        gpus = visible_gpus() if device == "cuda" else []
        self.at_once = max(1, min(at_once or len(gpus), jobs))
        share = share_of_cores(max(1, usable_cores() // self.at_once), device)
        self._slots = [
            share | ({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {})
            for slot in range(self.at_once)
        ]
        self._running: dict[Job, tuple[Worker, BaseFileLock, dict[str, str]]] = {}

    def active(self, jobs: Sequence[Job]) -> dict[Job, str | None]:
        for job in [job for job, (worker, *_) in self._running.items() if not worker.is_running]:
            self._end(job)
        return dict.fromkeys(self._running)

    def start(self, job: Job) -> bool:
        lock = job.claim()
        if lock is None:
            return False
        if job.is_finished:  # by another process, a moment ago
            lock.release()
            return False
        slot = self._slots.pop(0)
        self._running[job] = job.start(slot), lock, slot
        return True

    def close(self) -> None:
        for job in list(self._running):
            self._end(job)

    def _end(self, job: Job) -> None:
        worker, lock, slot = self._running.pop(job)
        worker.stop()
        lock.release()
        self._slots.append(slot)


def visible_gpus() -> list[str]:
    """Each as CUDA_VISIBLE_DEVICES names it."""
    import torch

    count = torch.cuda.device_count()
    if not count:
        raise InputError(
            "PyTorch finds no GPU. Give --slurm to use a cluster, or --device cpu with a small budget, "
            "such as --epochs 2 --set steps_per_epoch=20."
        )
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [gpu.strip() for gpu in named.split(",")][:count] if named else list(map(str, range(count)))
