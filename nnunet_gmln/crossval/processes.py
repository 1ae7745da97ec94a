"""Starts nnU-Net's commands in workers, each with its share of the machine."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_WORKER = (sys.executable, "-u", "-m", "nnunet_gmln.crossval.worker")
_STOCK_EXPORTERS, _STOCK_AUGMENTERS = 8, 12


def share_of_cores(cores: int, device: str) -> dict[str, str]:
    """nnU-Net's own numbers of helper processes, as far as the cores go. What the user has set stays."""
    spare = cores // 2 if device == "cpu" else cores
    variables = {
        "nnUNet_def_n_proc": max(1, min(spare, _STOCK_EXPORTERS)),
        "nnUNet_n_proc_DA": min(spare, _STOCK_AUGMENTERS),
        "OMP_NUM_THREADS": cores if device == "cpu" else 1,
    }
    return {name: os.environ.get(name) or str(value) for name, value in variables.items()}


class Worker:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [*_WORKER, *command],
                env={**os.environ, **variables},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait(self) -> int:
        try:
            return self._process.wait()
        finally:
            self.stop()

    def stop(self) -> None:
        """Also ends the helper processes that a crash leaves behind."""
        assert self._process.stdin
        self._process.stdin.close()
        if hasattr(os, "killpg"):
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
