"""How far the folds are and how long they will take, from nnU-Net's training logs."""

from statistics import fmean

from nnunet_gmln.crossval.jobs import Job
from nnunet_gmln.crossval.scheduling import ELSEWHERE, FAILED, FINISHED, RUNNING, States
from nnunet_gmln.durations import duration
from nnunet_gmln.results.logs import Position, position


class Tracker:
    def __init__(self) -> None:
        self._positions: dict[Job, Position] = {}

    def describe(self, states: States) -> list[str]:
        """A line for the whole, then one for each fold under way."""
        running = [job for job, state in states.items() if state in (RUNNING, ELSEWHERE)]
        self._positions |= {j: position(j.folder) for j in states if j in running or j not in self._positions}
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
        at = self._positions[job]
        stage = (
            "validating" if at.epochs_done >= job.epochs else f"epoch {at.epochs_done + 1} of {job.epochs}"
        )
        figures = (("loss", at.loss), ("pseudo Dice", at.dice))
        return ", ".join([stage, *(f"{name} {value:.3f}" for name, value in figures if value is not None)])
