"""Chooses a job's path: the fastest that has agreed with single precision here, start-up included."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from math import inf
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nnunet_gmln.architectures.base import SegmentationNetwork
from nnunet_gmln.errors import InputError
from nnunet_gmln.runtime.examination import calls_in_trial, needs_child
from nnunet_gmln.runtime.hardware import has_bf16
from nnunet_gmln.runtime.paths import GPU_WORDS, SINGLE, VARIABLE, RunPath, requested_words
from nnunet_gmln.runtime.trial import Trial
from nnunet_gmln.runtime.verdicts import Outcome, Verdict
from nnunet_gmln.runtime.workload import Workload

TIME_LIMIT_VARIABLE = "NNUNET_GMLN_TRIAL_SECONDS"

Report = Callable[[str], object]


class _Prospect(NamedTuple):
    """A guess that decides only whether a trial is worth its time."""

    word: str
    gain: float  # the share of a call that it may save
    seconds: float  # that it takes to get going


# Each is tried on top of the best path so far. Graphs come early, so that launches do not blur the other times.
_PROSPECTS = {
    # Compiling was slower on every CPU job that we timed, so there it takes `check-gpu --only` to try it.
    "cpu": (_Prospect("bf16", 0.35, 0), _Prospect("compile", 0, 600)),
    "cuda": (
        _Prospect("bf16", 0.5, 10),
        _Prospect("fp16", 0.5, 10),
        _Prospect("graphs", 0.5, 1),
        _Prospect("triton", 0.5, 15),
        _Prospect("lean", 0.03, 30),
        _Prospect("compile", 0.2, 200),
    ),
}
_CHILD_SECONDS, _IN_PROCESS_SECONDS = 5, 0.2
_SMALLEST_GAIN = 0.03  # below this, times differ by chance


@dataclass
class Choice:
    paths: list[RunPath]  # the best first; the last is the one to fall back on
    reason: str
    verdict: Verdict | None = None


def choose(workload: Workload, calls: float, report: Report, *, longest_trial: float = inf) -> Choice:
    """For a job of `calls` calls. Under torch.distributed, all ranks must call this together to train."""
    if (words := requested_words()) is not None:
        return _forced(workload, words)
    if not (workload.trains and dist.is_initialized()):
        return Search(workload, calls, report, longest_trial=longest_trial).run()
    # NCCL would give up on a rank that compiles.
    group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    choice = Search(workload, calls, report, longest_trial=longest_trial).run()
    rankings: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(rankings, choice.paths, group)
    dist.destroy_process_group(group)
    agreed = next((path for path in rankings[0] if all(path in other for other in rankings)), SINGLE)
    # One path only: a rank that started a step anew would leave the others waiting in another collective.
    reason = choice.reason if agreed == choice.paths[0] else "it is the best that passed on every rank"
    return Choice([agreed], reason)


def ruled_out(workload: Workload) -> dict[str, str]:
    """The words that make no sense for this job on this machine, each with the reason."""
    reasons = {}
    if find_spec("triton") is None:
        reasons["triton"] = "Triton is not installed"
    if not any(isinstance(module, SegmentationNetwork) for module in workload.network.modules()):
        reasons |= dict.fromkeys(("lean", "triton"), "this network has no other forms")
    if workload.device.type != "cuda":
        reasons |= dict.fromkeys(GPU_WORDS, "that is for GPUs")
    return reasons | workload.ruled_out


def _forced(workload: Workload, words: Sequence[str]) -> Choice:
    impossible = {word: reason for word, reason in ruled_out(workload).items() if word in words}
    path = workload.plain.with_words(word for word in words if word not in impossible)
    reason = f"{VARIABLE} says so" + "".join(f"; without {word}: {why}" for word, why in impossible.items())
    if workload.trains and dist.is_initialized():
        return Choice([path], reason)
    simpler = [path.without(["compile"]), path.without(["compile", "triton"]), RunPath(path.precision)]
    return Choice(list(dict.fromkeys([path, *simpler])), reason)


class Search:
    """Improves the plain path one word at a time, from stored outcomes and from trials that promise to pay.

    With `anew`, every path is tried again. A path whose start-up is guessed at `longest_trial` seconds or more is not.
    """

    def __init__(
        self,
        workload: Workload,
        calls: float,
        report: Report,
        *,
        anew: bool = False,
        longest_trial: float = inf,
    ) -> None:
        self._workload, self._calls, self._report, self._anew = workload, calls, report, anew
        self._verdict, self._trial = Verdict(workload), Trial(workload)
        self._cleanup = ExitStack()
        self._longest_trial = longest_trial
        self._may_try = None if longest_trial else False  # None until the first trial is wanted
        self.tried: dict[RunPath, Outcome] = {}

    def run(self, only: Sequence[RunPath] = ()) -> Choice:
        with self._cleanup:
            self._cleanup.callback(self._trial.close)
            for path in only:
                self._try(path, _Prospect("", 1, 600 if path.compile else 30))
            if not only:
                self._improve()
        paths = self._ranking(self._stored_paths())
        return Choice(paths, self._reason(paths[0]), self._verdict)

    def _improve(self) -> None:
        considered: list[RunPath] = []
        for prospect in self._prospects():
            best = self._ranking([SINGLE, *considered])[0]
            candidate = self._improved(best, prospect.word)
            if candidate is not None and self._is_worth_trying(candidate, prospect):
                self._try(self._workload.plain, prospect)
                if self._ranking([SINGLE, *considered])[0] != best:
                    return self._improve()  # the plain path has turned out not to be the one to build on
                self._try(candidate, prospect)
            considered += [candidate] if candidate else []

    def _prospects(self) -> Iterator[_Prospect]:
        unusable = set(ruled_out(self._workload))
        if not has_bf16(self._workload.device):
            unusable.add("bf16")
        if os.environ.get("nnUNet_compile", "true").lower() not in ("true", "1", "t"):
            unusable.add("compile")
        return (
            prospect for prospect in _PROSPECTS[self._workload.device.type] if prospect.word not in unusable
        )

    @staticmethod
    def _improved(best: RunPath, word: str) -> RunPath | None:
        if word in ("bf16", "fp16") and best.precision != "fp32":
            return None
        return None if word in best.words else best.with_words([word])

    def _outcome(self, path: RunPath) -> Outcome | None:
        return self.tried.get(path) if self._anew else self._verdict.get(path)

    def _seconds_of_a_call(self) -> float:
        plain = self._outcome(self._workload.plain)
        return plain.seconds if plain and plain.seconds else _guessed_seconds(self._workload)

    def _cost(self, path: RunPath, prospect: _Prospect) -> float:
        return prospect.seconds + calls_in_trial(self._workload, path) * self._seconds_of_a_call()

    def _is_worth_trying(self, path: RunPath, prospect: _Prospect) -> bool:
        if self._outcome(path) is not None or prospect.seconds >= self._longest_trial:
            return False
        cost = self._cost(path, prospect)
        if not needs_child(self._workload, path):
            cost += _IN_PROCESS_SECONDS
        elif not self.tried:
            first = _PROSPECTS[self._workload.device.type][0]
            cost += _CHILD_SECONDS + sum(
                self._cost(needed, first) for needed in {SINGLE, self._workload.plain}
            )
        return prospect.gain * self._calls * self._seconds_of_a_call() > cost

    def _try(self, path: RunPath, prospect: _Prospect) -> None:
        if self._may_try is None:
            patience = prospect.gain * self._calls * self._seconds_of_a_call()
            try:
                self._cleanup.enter_context(self._verdict.locked(min(patience, 24 * 3600)))
                self._may_try = True
            except TimeoutError:  # the other process's trial takes longer than this job could gain
                self._may_try = False
        for needed in (SINGLE, path):
            single = self._outcome(SINGLE)
            if self._may_try and self._outcome(path) is None and needed not in self.tried:
                if single is not None and single.problem:
                    return
                self._run_trial(needed, prospect)

    def _run_trial(self, path: RunPath, prospect: _Prospect) -> None:
        limit = (
            _configured_time_limit() or 120 + 4 * self._cost(path, prospect) + 100 * self._seconds_of_a_call()
        )
        if needs_child(self._workload, path):
            self._report(f"Trying {path} in a child process, for at most {limit:.0f} s.")
        outcome = self.tried[path] = self._trial.run(path, limit)
        self._verdict.record(path, outcome)

    def _stored_paths(self) -> list[RunPath]:
        usable = {self._workload.plain.precision, "fp32", *(prospect.word for prospect in self._prospects())}
        return [path for path in self._verdict.outcomes if usable.issuperset(path.words)]

    def _ranking(self, paths: Sequence[RunPath]) -> list[RunPath]:
        """Ends with the plain path, or with single precision if the plain one is known to be wrong."""
        plain = self._outcome(self._workload.plain)
        last = SINGLE if plain is not None and plain.disagrees else self._workload.plain

        def job_seconds(path: RunPath) -> float:
            outcome = self._outcome(path)
            if outcome is None or outcome.problem:
                return inf
            return outcome.seconds + outcome.start_up / self._calls

        faster = [path for path in paths if job_seconds(path) < (1 - _SMALLEST_GAIN) * job_seconds(last)]
        return [*sorted(set(faster), key=job_seconds), last]

    def _reason(self, best: RunPath) -> str:
        known = {path: outcome for path in self._stored_paths() if (outcome := self._outcome(path))}
        if not known:
            if all(prospect.word == "compile" for prospect in self._prospects()):
                return "it is the plain path"
            if self._may_try is False:
                return "no other path has been tried yet"
            return "no faster path would repay its trial in a job this short"
        parts = ["it is the plain path"]
        if best in known and not known[best].problem:
            times = ", ".join(f"{path} {o.seconds:.3g} s" for path, o in known.items() if not o.problem)
            source = "this trial" if self.tried else "a stored trial"
            parts = [
                f"it is the fastest for this job that agreed with single precision in {source} ({times})"
            ]
        return "; ".join(parts + [f"not {path}: {o.problem}" for path, o in known.items() if o.problem])


def _guessed_seconds(workload: Workload) -> float:
    """Of one call, before any was timed: about what our networks take."""
    voxels = workload.images[:, 0].numel() * (4 if workload.trains else 1)
    if workload.device.type == "cuda":
        return max(voxels * 4e-9, 0.05 if workload.trains else 0.015)
    return voxels * 0.35e-6 / max(1, torch.get_num_threads() / 2) ** 0.5


def _configured_time_limit() -> float | None:
    value = os.environ.get(TIME_LIMIT_VARIABLE)
    if value and not value.replace(".", "", 1).isdecimal():
        raise InputError(f"{TIME_LIMIT_VARIABLE} must be a number of seconds, not {value!r}.")
    return float(value) if value else None
