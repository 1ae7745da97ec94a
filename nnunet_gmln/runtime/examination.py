"""Runs a workload on one path, times it, and judges its results."""

from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Any

import torch
from torch import Tensor

from nnunet_gmln.runtime.agreement import ROUNDING_GRIDS, Reference, Rounding, disagreement, reference_from
from nnunet_gmln.runtime.allocator import limit_heap
from nnunet_gmln.runtime.graphs import Replayed
from nnunet_gmln.runtime.hardware import synchronize
from nnunet_gmln.runtime.paths import SINGLE, RunPath
from nnunet_gmln.runtime.verdicts import Outcome
from nnunet_gmln.runtime.workload import Workload

_WARM_UP_CALLS = 2
_SECONDS_TO_SETTLE = 4  # the first calls also pay for fresh memory
_SECONDS_TO_LOAD_KERNELS = 2


def needs_child(workload: Workload, path: RunPath) -> bool:
    """A CPU's forward pass in another precision is harmless, and a child would take longer than a short job."""
    return workload.trains or workload.device.type != "cpu" or path.compile


def calls_in_trial(workload: Workload, path: RunPath) -> int:
    recording = Replayed.WARM_UP_CALLS + 1 if path.graphs else 0
    return 1 + (_WARM_UP_CALLS + recording if needs_child(workload, path) else 0)


def described(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])}"[:300]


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
    if workload.device.type == "cuda" and not path.compile:
        # The rest built kernels that are now on disk, or was cuDNN's search, which every path needs.
        start_up = min(start_up, _SECONDS_TO_LOAD_KERNELS * (path.form == "triton") + path.graphs)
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
