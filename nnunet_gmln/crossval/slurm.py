"""Trains folds as Slurm jobs, which go on when the command that submitted them ends."""

import getpass
import hashlib
import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from filelock import FileLock

from nnunet_gmln.crossval.jobs import Job
from nnunet_gmln.crossval.processes import share_of_cores
from nnunet_gmln.errors import InputError
from nnunet_gmln.processes import usable_cores

MAX_REQUEUES_AT_TIME_LIMIT = 50
_WARNING_SECONDS = 60
_MEMORY = {"mem", "mem-per-cpu", "mem-per-gpu"}
_GPUS = {"gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task"}
# What users and sites set for every job. The other variables describe the job that this command runs in.
_SETTINGS = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_EXPORT_ENV")


class Slurm:
    seconds_between_looks = 10.0

    def __init__(self, device: str, at_once: int | None, jobs: int, options: Mapping[str, str]) -> None:
        if not find_spec("submitit"):
            raise InputError("--slurm needs submitit, which the extra `slurm` brings: pip install submitit")
        if not shutil.which("sbatch"):
            raise InputError("sbatch was not found. Use --slurm on a login node of the cluster.")
        self.at_once = at_once or jobs
        self._options = sbatch_options(options, device)
        self._minutes = minutes_of(self._options.pop("time"))
        queue = _queue()
        if queue is None:
            raise InputError("Slurm does not answer. Check the cluster with squeue.")
        self._queue = queue

    def active(self, jobs: Sequence[Job]) -> dict[Job, str | None]:
        """Those that an earlier command submitted are found too. A busy controller changes nothing."""
        if (queue := _queue()) is not None:
            self._queue = queue
        return {job: self._queue[job_name(job)] for job in jobs if job_name(job) in self._queue}

    def start(self, job: Job) -> bool:
        import submitit

        with FileLock(job.results / ".submission.lock"):
            if (lock := job.claim()) is None:
                return False
            lock.release()
            if (queue := _queue()) is None or job_name(job) in queue or job.is_finished:
                return False
            executor = submitit.SlurmExecutor(job.log.parent, max_num_timeout=MAX_REQUEUES_AT_TIME_LIMIT)
            executor.update_parameters(
                job_name=job_name(job),
                time=self._minutes,
                signal_delay_s=_WARNING_SECONDS,
                stderr_to_stdout=True,
                wckey=None,
                srun_args=["--cpus-per-task", self._options["cpus-per-task"]],  # srun does not inherit it
                additional_parameters={"requeue": True, **self._options},
            )
            try:
                with _outside_any_job():
                    executor.submit(FoldTask(), job)
            except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
                raise InputError(f"Slurm refused {job}: {str(error).strip()}. See --sbatch.") from None
        self._queue[job_name(job)] = "queued"
        return True

    def close(self) -> None:
        """The jobs stay."""


class FoldTask:
    """What runs on the node. submitit requeues it on Slurm's warning, and it resumes like any rerun."""

    def __call__(self, job: Job) -> None:
        self._is_being_stopped = False
        signal.signal(signal.SIGTERM, self._note_stop)
        while (lock := job.claim()) is None:
            time.sleep(5)
        with lock:
            if job.is_finished or job.start(share_of_cores(usable_cores(), job.device)).wait() == 0:
                return
        # Slurm's signals reach the training too. Ending now would count as a failure, with no requeue.
        time.sleep(2)
        while self._is_being_stopped:
            time.sleep(1)
        raise RuntimeError(f"{job} failed. See {job.log}")

    def _note_stop(self, *_: Any) -> None:
        if not self._is_being_stopped:
            self._is_being_stopped = True
            _requeue_if_preempted(os.environ["SLURM_JOB_ID"])

    def checkpoint(self, job: Job) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(FoldTask(), job)


def _requeue_if_preempted(job_id: str) -> None:
    """Many clusters cancel such a job, with the same signal as scancel sends. Only its record tells them apart."""
    record = subprocess.run(["scontrol", "show", "job", job_id], capture_output=True, text=True).stdout
    if re.search(r"\bJobState=PREEMPTED|\bPreemptTime=\d", record):
        subprocess.run(["scontrol", "requeue", job_id], check=False)


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """A job inherits the environment, and its srun would ask for the submitting job's tasks and memory."""
    from submitit.helpers import clean_env

    settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    with clean_env():
        os.environ.update(settings)
        yield


def job_name(job: Job) -> str:
    digest = hashlib.sha256(bytes(job.folder.path.resolve())).hexdigest()[:10]
    return f"{job.contender}-{job.fold}-{digest}"


def sbatch_options(given: Mapping[str, str], device: str) -> dict[str, Any]:
    """Ours, unless the user asks for the same resource in any of sbatch's ways."""
    options: dict[str, Any] = {key.lstrip("-").replace("_", "-"): value for key, value in given.items()}
    for key, value in options.items():
        if not re.fullmatch(r"[a-z][a-z-]+", key) or "\n" in str(value):
            raise InputError(f"--sbatch takes sbatch's long options, such as partition=gpu, not {key!r}.")
        if key in ("job-name", "array", "signal", "output", "error", "cpus-per-gpu"):
            raise InputError(f"crossval cannot pass --sbatch {key} on, as it conflicts with its own.")
    defaults = {"time": "1-0", "cpus-per-task": "12"}
    if not options.keys() & _MEMORY:
        defaults["mem"] = "32G"
    if device == "cuda" and not options.keys() & _GPUS:
        defaults["gres"] = "gpu:1"
    return defaults | {key: True if value == "" else value for key, value in options.items()}


def minutes_of(limit: str) -> int:
    """Reads sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(limit))
    if match:
        parts = list(map(int, match[2].split(":")))
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = int(match[1] or 0) * 86400 + sum(p * unit for p, unit in zip(parts, units, strict=False))
        if seconds > _WARNING_SECONDS:
            return math.ceil(seconds / 60)
    raise InputError(f"--sbatch time takes two minutes or more, such as 90 or 12:00:00, not {limit!r}.")


def _queue() -> dict[str, str | None] | None:
    """By job name, why each of the user's jobs waits; None for one that runs."""
    listing = subprocess.run(
        ["squeue", "--noheader", "--all", "--user", getpass.getuser(), "--format", "%T|%r|%j"],
        capture_output=True,
        text=True,
    )
    if listing.returncode:
        return None
    rows = (line.split("|", 2) for line in listing.stdout.splitlines() if line.count("|") >= 2)
    return {
        name: None if state in ("RUNNING", "COMPLETING") else f"queued ({reason})"
        for state, reason, name in rows
    }
