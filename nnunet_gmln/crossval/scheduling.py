"""Keeps a machine or a cluster busy until every fold has finished or failed."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from nnunet_gmln.crossval.jobs import Job

WAITING, RUNNING, ELSEWHERE = "waiting", "running", "held by another process"
FINISHED, FAILED = "finished", "failed"

States = Mapping[Job, str]


class Backend(Protocol):
    at_once: int
    seconds_between_looks: float

    def active(self, jobs: Sequence[Job]) -> dict[Job, str | None]:
        """The jobs under way, each with what it waits for, if anything."""

    def start(self, job: Job) -> bool:
        """False if the fold is another process's for now."""

    def close(self) -> None: ...


def run_jobs(jobs: Sequence[Job], backend: Backend, watch: Callable[[States], None]) -> States:
    """Starts each job at most once. A fold that another process gives up is taken over."""
    states = dict.fromkeys(jobs, WAITING)
    started: set[Job] = set()
    try:
        while True:
            open_ = [job for job, state in states.items() if state not in (FINISHED, FAILED)]
            active = backend.active(open_)
            for job in open_:
                if job in active:
                    states[job] = active[job] or RUNNING
                elif job.is_finished:
                    states[job] = FINISHED
                elif job in started:
                    states[job] = FAILED
                elif len(active) >= backend.at_once:
                    states[job] = WAITING
                elif backend.start(job):
                    started.add(job)
                    active[job], states[job] = None, RUNNING
                else:
                    states[job] = ELSEWHERE
            watch(dict(states))
            if set(states.values()) <= {FINISHED, FAILED}:
                return states
            time.sleep(backend.seconds_between_looks)
    finally:
        backend.close()
