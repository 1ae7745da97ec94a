"""Runs a workload on one path, times it, and judges its results. As a program, it does so in a child."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, thread_time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nnunet_gmln.processes import end_with_parent, kill_tree, last_line
from nnunet_gmln.runtime.agreement import ROUNDING_GRIDS, Reference, Rounding, disagreement, reference_from
from nnunet_gmln.runtime.allocator import limit_heap
from nnunet_gmln.runtime.graphs import Replayed
from nnunet_gmln.runtime.hardware import synchronize
from nnunet_gmln.runtime.paths import SINGLE, RunPath
from nnunet_gmln.runtime.setup import prepare_process
from nnunet_gmln.runtime.verdicts import Outcome
from nnunet_gmln.runtime.workload import Workload

_CHILD = (sys.executable, "-m", "nnunet_gmln.runtime.trial")
_WARM_UP_CALLS = {"cpu": 2, "cuda": Replayed.WARM_UP_CALLS + 8}
_SECONDS_TO_SETTLE = 4  # the first calls also pay for fresh memory


def needs_child(workload: Workload, path: RunPath) -> bool:
    """A CPU's forward pass in another precision is harmless, and a child would take longer than a short job."""
    return workload.trains or workload.device.type != "cpu" or path.compile


def calls_in_trial(workload: Workload, path: RunPath) -> int:
    return 1 + (_WARM_UP_CALLS[workload.device.type] if needs_child(workload, path) else 0)


def described(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])}"[:300]


class Trial:
    """Single precision must be run first, since it is the reference for the other paths."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._reference: Reference | None = None
        self._folder: TemporaryDirectory[str] | None = None

    def run(self, path: RunPath, time_limit: float) -> Outcome:
        try:
            if needs_child(self._workload, path):
                outcome, self._reference = self._run_in_child(path, time_limit)
            else:
                outcome, self._reference = examine(self._workload, path, self._reference)
        except Exception as error:  # a failure costs speed, never the job
            return Outcome(problem=described(error))
        return outcome

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()

    def _run_in_child(self, path: RunPath, time_limit: float) -> tuple[Outcome, Reference | None]:
        import cloudpickle  # users' classes are often in modules that a child could not import

        self._folder = self._folder or TemporaryDirectory(prefix="nnunet-gmln-trial-")
        task, answer, log = (Path(self._folder.name, name) for name in ("task", "answer", "log"))
        backend = dist.get_backend() if dist.is_initialized() else None
        content = self._workload, path, self._reference, torch.get_num_threads(), backend
        torch.save(content, task, pickle_module=cloudpickle)
        answer.unlink(missing_ok=True)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with (
            log.open("wb") as output,
            subprocess.Popen(
                [*_CHILD, task, answer], stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment
            ) as child,
        ):
            try:
                status = child.wait(time_limit)
            except subprocess.TimeoutExpired:
                return Outcome(problem=f"no answer within {time_limit:.0f} s"), self._reference
            finally:
                if child.poll() is None:
                    kill_tree(child.pid)
        if status != 0:
            cause = (
                signal.strsignal(-status) if status < 0 else f"exit status {status}, {last_line(log)[:300]}"
            )
            return Outcome(problem=f"it crashed ({cause})"), self._reference
        outcome, reference = torch.load(answer, weights_only=True)
        return Outcome(**outcome), reference or self._reference


def examine(
    workload: Workload, path: RunPath, reference: Reference | None
) -> tuple[Outcome, Reference | None]:
    seconds: list[float] = []
    # On a CPU, this thread's own time is that of an idle machine, whatever else runs beside the trial.
    clock = thread_time if workload.device.type == "cpu" else perf_counter

    def timed(call: Callable[[], Any]) -> Any:
        start = clock()
        result = call()
        synchronize(workload.device)
        seconds.append(clock() - start)
        limit_heap()
        return result

    began = perf_counter()
    probe = workload.probe(path)
    fewest = calls_in_trial(workload, path) - 1
    while len(seconds) < fewest or (len(seconds) < 3 * fewest and sum(seconds) < _SECONDS_TO_SETTLE):
        timed(probe.warm_up)
    results = _on_host(timed(probe.results))
    start_up = max(0, perf_counter() - began - len(seconds) * min(seconds))
    if reference is not None:
        problem = disagreement(results, reference)
        return Outcome(
            seconds=min(seconds), start_up=start_up, problem=problem, disagrees=bool(problem)
        ), reference
    assert path == SINGLE
    if not all(value.isfinite().all() for value in results.values()):
        return Outcome(problem="its results for this input are not finite"), None
    rounded = []
    for grid in ROUNDING_GRIDS if workload.trains else ():
        with Rounding(grid):
            rounded.append(_on_host(probe.results()))
        limit_heap()
    return Outcome(seconds=min(seconds), start_up=start_up), reference_from(results, rounded)


def _on_host(results: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.detach().to("cpu", torch.float32, copy=True) for name, value in results.items()}


def _answer(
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


def main(task: str, answer: str) -> None:
    workload, path, reference, threads, backend = torch.load(task, weights_only=False)
    end_with_parent()
    torch.set_num_threads(threads)
    prepare_process(workload.device)
    if workload.device.type == "cuda":
        torch.cuda.set_device(workload.device)
        torch.backends.cudnn.allow_tf32 = reference is not None
    if backend is not None:  # a group of one, for a loss that gathers from all ranks
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    outcome, made = _answer(workload, path, reference)
    torch.save((outcome.model_dump(), made if reference is None else None), answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
