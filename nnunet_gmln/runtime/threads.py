"""Lets PyTorch's threads share the cores with other work.

Between operations, GNU OpenMP's threads spin for milliseconds. That is fastest on an idle machine, and tens of
times slower on a busy one, where they spin while the thread that they wait for has no core. The policy is fixed
when PyTorch loads, but OpenMP also stops spinning while it manages more threads than there are cores. So an
idle team of threads is kept for as long as this process has to queue for cores.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Event, Thread
from time import monotonic, sleep
from typing import Any

import torch

from nnunet_gmln.runtime.allocator import glibc

_SECONDS_BETWEEN_LOOKS = 0.1
_CROWDED = 0.25  # threads in the queue, on average
_CALM_SECONDS = 1


@cache
def share_cores() -> None:
    if _openmp() is not None:
        Thread(target=_watch, name="nnunet-gmln-cores", daemon=True).start()


def use_one_thread() -> None:
    """For a helper thread, whose own team would stop the main one from spinning."""
    if (openmp := _openmp()) is not None:
        torch.get_num_threads()  # PyTorch sets a new thread's count on its first use
        openmp.omp_set_num_threads(1)


def _openmp() -> Any:
    return libc if hasattr(libc := glibc(), "GOMP_parallel") else None


def _watch() -> None:
    watcher = _Watcher(monotonic, _seconds_queued, _start_idle_team)
    while True:
        sleep(_SECONDS_BETWEEN_LOOKS)
        watcher.look()


class _Watcher:
    def __init__(
        self,
        clock: Callable[[], float],
        queued: Callable[[], float | None],
        start_team: Callable[[Event], object],
    ) -> None:
        self._clock, self._queued, self._start_team = clock, queued, start_team
        self._last_look, self._last_queued, self._last_crowded = clock(), queued(), 0.0
        self._dismissal: Event | None = None

    def look(self) -> None:
        now, queued, before = self._clock(), self._queued(), self._last_queued
        if before is None or queued is None or queued - before > _CROWDED * (now - self._last_look):
            self._last_crowded = now
            if self._dismissal is None:
                self._dismissal = Event()
                self._start_team(self._dismissal)
        elif self._dismissal is not None and now - self._last_crowded > _CALM_SECONDS:
            self._dismissal.set()
            self._dismissal = None
        self._last_look, self._last_queued = now, queued


def _start_idle_team(dismissal: Event) -> Thread:
    """A team lives as long as the thread that started it. All that its members ever run is `getpid`."""

    def lead() -> None:
        openmp = _openmp()
        openmp.GOMP_parallel(openmp.getpid, None, (os.cpu_count() or 1) + 1, 0)
        dismissal.wait()

    leader = Thread(target=lead, daemon=True)
    leader.start()
    return leader


def _seconds_queued() -> float | None:
    """How long this process's threads have been ready to run without a core; None if the kernel does not say."""
    nanoseconds = []
    for thread in os.listdir("/proc/self/task") if os.path.isdir("/proc/self/task") else ():
        with suppress(OSError):
            nanoseconds.append(int(Path("/proc/self/task", thread, "schedstat").read_bytes().split()[1]))
    return sum(nanoseconds) / 1e9 if nanoseconds else None
