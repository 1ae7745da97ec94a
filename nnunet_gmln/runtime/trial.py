"""Examines one path after another, in a child process if that is safer. As a program, it is that child."""

import gc
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep

import torch
import torch.distributed as dist

from nnunet_gmln.files import atomic
from nnunet_gmln.processes import end_with_parent, kill_tree, last_line
from nnunet_gmln.runtime.agreement import Reference
from nnunet_gmln.runtime.examination import described, examine, needs_child
from nnunet_gmln.runtime.paths import RunPath
from nnunet_gmln.runtime.setup import prepare_process
from nnunet_gmln.runtime.verdicts import Outcome
from nnunet_gmln.runtime.workload import Workload

_SECONDS_BETWEEN_LOOKS = 0.02


class Trial:
    """Single precision must be run first, since it is the reference for the other paths."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._reference: Reference | None = None
        self._child: _Child | None = None

    def run(self, path: RunPath, time_limit: float) -> Outcome:
        try:
            if needs_child(self._workload, path):
                self._child = self._child or _Child()
                outcome, made = self._child.ask(self._workload, path, self._reference, time_limit)
            else:
                outcome, made = examine(self._workload, path, self._reference)
        except Exception as error:  # a failure costs speed, never the job
            outcome, made = Outcome(problem=described(error)), None
        self._reference = self._reference or made
        if outcome.problem:  # it may have poisoned the child
            self.close()
        return outcome

    def close(self) -> None:
        if self._child is not None:
            self._child.stop()
            self._child = None


class _Child:
    """It takes numbered tasks from a folder. Starting it and cuDNN's search take longer than most tasks."""

    def __init__(self) -> None:
        self._folder = TemporaryDirectory(prefix="nnunet-gmln-trial-")
        self._log, self._numbers = Path(self._folder.name, "log"), count()
        with self._log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "nnunet_gmln.runtime.trial", self._folder.name],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )

    def ask(
        self, workload: Workload, path: RunPath, reference: Reference | None, time_limit: float
    ) -> tuple[Outcome, Reference | None]:
        import cloudpickle  # users' classes are often in modules that a child could not import

        task, answer = _files(self._folder.name, next(self._numbers))
        backend = dist.get_backend() if dist.is_initialized() else None
        with atomic(task) as draft:
            torch.save((workload, path, reference, torch.get_num_threads(), backend), draft, cloudpickle)
        deadline = monotonic() + time_limit
        while not answer.is_file():
            if (status := self._process.poll()) is not None:
                exited = f"exit status {status}, {last_line(self._log)[:300]}"
                return Outcome(
                    problem=f"it crashed ({signal.strsignal(-status) if status < 0 else exited})"
                ), None
            if monotonic() > deadline:
                return Outcome(problem=f"no answer within {time_limit:.0f} s"), None
            sleep(_SECONDS_BETWEEN_LOOKS)
        task.unlink()
        outcome, made = torch.load(answer, weights_only=True)
        return Outcome(**outcome), made

    def stop(self) -> None:
        with self._process:
            if self._process.poll() is None:
                kill_tree(self._process.pid)
        self._folder.cleanup()


def _files(folder: str, number: int) -> tuple[Path, Path]:
    return Path(folder, f"task{number}"), Path(folder, f"answer{number}")


def _examine_in_any_memory(
    workload: Workload, path: RunPath, reference: Reference | None
) -> tuple[Outcome, Reference | None]:
    # Single precision needs twice the job's memory, so on a small card its activations wait on the host.
    for place in (nullcontext(), torch.autograd.graph.save_on_cpu()):
        try:
            with place:
                return examine(workload, path, reference)
        except Exception as error:
            outcome = Outcome(problem=described(error))
            if reference is not None or not isinstance(error, torch.OutOfMemoryError):
                break
    return outcome, None


def _answer(task: Path, answer: Path) -> None:
    workload, path, reference, threads, backend = torch.load(task, weights_only=False)
    torch.set_num_threads(threads)
    prepare_process(workload.device)
    if workload.device.type == "cuda":
        torch.cuda.set_device(workload.device)
        torch.cuda.empty_cache()
        torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = reference is not None
    if (
        backend is not None and not dist.is_initialized()
    ):  # a group of one, for a loss that gathers from all ranks
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    outcome, made = _examine_in_any_memory(workload, path, reference)
    with atomic(answer) as draft:
        torch.save((outcome.model_dump(), made if reference is None else None), draft)


def main(folder: str) -> None:
    end_with_parent()
    for number in count():
        task, answer = _files(folder, number)
        while not task.is_file():
            sleep(_SECONDS_BETWEEN_LOOKS)
        _answer(task, answer)
        gc.collect()  # networks refer to themselves, and the next task needs the memory


if __name__ == "__main__":
    main(*sys.argv[1:])
