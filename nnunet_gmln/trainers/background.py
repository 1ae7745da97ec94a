"""Saving and plotting beside the training, so that the device does not wait for them."""

import json
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from nnunet_gmln.files import atomic

_SECONDS_BETWEEN_PLOTS = 60


class BackgroundWriter:
    def __init__(self) -> None:
        self._saver = ThreadPoolExecutor(1)
        self._plotter = ThreadPoolExecutor(1)
        self._saves: dict[Path, Future[None]] = {}
        self._plot: Future[Any] | None = None
        self._last_plot = monotonic()

    def save(self, checkpoint: dict[str, Any], path: Path) -> None:
        if path in self._saves:
            self._saves.pop(path).result()  # bounds the copies in memory, and reports a full disk
        self._saves[path] = self._saver.submit(_save, deepcopy(checkpoint), path)

    def plot_if_due(self, curves: dict[str, list[Any]], folder: str) -> None:
        """In a process of its own: in a thread, matplotlib would hold the interpreter's lock."""
        if monotonic() - self._last_plot < _SECONDS_BETWEEN_PLOTS or (self._plot and not self._plot.done()):
            return
        self._last_plot = monotonic()
        command = [sys.executable, "-m", "nnunet_gmln.trainers.progress_plot", folder]
        self._plot = self._plotter.submit(
            subprocess.run, command, input=json.dumps(curves), text=True, check=False
        )

    def wait(self) -> None:
        while self._saves:
            self._saves.popitem()[1].result()
        if self._plot is not None:
            self._plot.result()


def _save(checkpoint: dict[str, Any], path: Path) -> None:
    with atomic(path) as draft:
        torch.save(checkpoint, draft)
