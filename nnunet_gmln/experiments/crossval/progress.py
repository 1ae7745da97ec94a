"""How far the folds are and how long they will take, from nnU-Net's training logs."""

import re
from dataclasses import dataclass
from statistics import fmean, median

from nnunet_gmln.experiments.crossval.fold_state import training_log
from nnunet_gmln.experiments.crossval.jobs import Job
from nnunet_gmln.experiments.crossval.scheduling import ELSEWHERE, FAILED, FINISHED, RUNNING, States

_RECENT_EPOCHS = 10


@dataclass(frozen=True)
class Position:
    epochs_done: int
    epoch_seconds: float | None

    @classmethod
    def of(cls, job: Job) -> "Position":
        done, seconds, current = 0, [], 0
        for epoch, time in re.findall(
            r": Epoch (?:(\d+)|time: ([\d.]+) s) *$", training_log(job.folder), re.M
        ):
            if epoch:
                done = current = int(epoch)
            else:
                done = current + 1
                seconds.append(float(time))
        return cls(done, median(seconds[-_RECENT_EPOCHS:]) if seconds else None)


class Tracker:
    def __init__(self) -> None:
        self._positions: dict[Job, Position] = {}

    def describe(self, states: States) -> list[str]:
        """A line for the whole, then one for each fold under way."""
        running = [job for job, state in states.items() if state in (RUNNING, ELSEWHERE)]
        self._positions |= {j: Position.of(j) for j in states if j in running or j not in self._positions}
        counts = list(states.values())
        whole = f"{counts.count(FINISHED)} of {len(states)} folds finished"
        if FAILED in counts:
            whole += f", {counts.count(FAILED)} failed"
        for state in sorted({state for state in counts if state.startswith("queued")}):
            whole += f", {counts.count(state)} {state}"
        if left := self.seconds_left(states, max(1, len(running))):
            whole += f"; about {duration(left)} of training left"
        return [whole, *(f"  {job}: {self._stage(job)}" for job in running)]

    def seconds_left(self, states: States, at_once: int) -> float | None:
        """A contender that has not finished an epoch is taken to be as fast as the others' mean."""
        paces = {job.contender: at.epoch_seconds for job, at in self._positions.items() if at.epoch_seconds}
        if not paces:
            return None
        left = [
            (job.epochs - self._positions[job].epochs_done) * paces.get(job.contender, fmean(paces.values()))
            for job, state in states.items()
            if state not in (FINISHED, FAILED)
        ]
        return max([sum(left) / at_once, *left])

    def _stage(self, job: Job) -> str:
        done = self._positions[job].epochs_done
        return "validating" if done >= job.epochs else f"epoch {done + 1} of {job.epochs}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
