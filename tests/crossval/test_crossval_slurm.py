"""The cluster must share pytest's temporary folder, as one with a single node does."""

import os
import subprocess
from importlib.util import find_spec
from unittest.mock import Mock

import pytest

from nnunet_gmln.crossval import slurm
from nnunet_gmln.crossval.slurm import job_name, minutes_of, sbatch_options
from nnunet_gmln.crossval.study import Study
from nnunet_gmln.errors import InputError
from tests.crossval.rehearsal import (
    DATASET,
    Rehearsal,
    finish,
    is_gone,
    read_until,
    slurm_answers,
    wait_until,
)

SMALL = ("--slurm", "--sbatch", "cpus-per-task=1", "--sbatch", "mem=200M", "--sbatch", "time=10")
ONE_FOLD = (*SMALL, "--contenders", "stock", "--folds", "0")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    if not (find_spec("submitit") and slurm_answers()):
        pytest.skip("needs submitit and a Slurm cluster")
    rehearsal = Rehearsal(tmp_path, monkeypatch)
    rehearsal.names = [job_name(job) for job in Study.design(DATASET, folds=[0]).jobs]
    yield rehearsal
    rehearsal.close()
    for name in rehearsal.names:
        subprocess.run(["scancel", "--name", name], check=True)


def queued(name):
    return subprocess.check_output(["squeue", "-h", "-o", "%i", "--name", name], text=True).split()


def test_a_rerun_follows_the_jobs_of_a_killed_command(cluster):
    hold = cluster.flag("hold")
    first = cluster.start(*ONE_FOLD)
    wait_until(cluster.events)
    first.kill()
    second = cluster.start(*ONE_FOLD)
    read_until(second, "stock fold 0: running")
    (job,) = queued(cluster.names[0])

    subprocess.run(["scancel", job], check=True)  # and takes over one that ends unfinished
    wait_until(lambda: is_gone(cluster.events()[0]["pid"]))
    hold.unlink()
    finish(second)
    assert list(cluster.epochs().values()) == [[0, 1, 2]]


def test_the_warning_before_a_time_limit_requeues_and_a_failure_stops_no_other(cluster):
    hold = cluster.flag("hold")
    cluster.flag("fail_nnUNetTrainerGMLN")
    process = cluster.start(*SMALL, "--contenders", "stock,gmln", "--folds", "0")
    wait_until(cluster.events)
    (job,) = queued(cluster.names[0])
    subprocess.run(["scancel", "--signal", "USR2", job], check=True)
    wait_until(lambda: is_gone(cluster.events()[0]["pid"]))
    hold.unlink()
    assert "1 of 2 folds failed: gmln fold 0." in finish(process, status=1)
    assert list(cluster.epochs().values()) == [[0, 1, 2]]


def test_a_refused_submission_is_a_message(cluster):
    assert "partition" in cluster.run(*ONE_FOLD, "--sbatch", "partition=no-such-thing", status=1)


def test_a_job_takes_nothing_from_the_job_that_submits_it(cluster, monkeypatch):
    for name, value in {
        "SLURM_NTASKS": "64",
        "SLURM_MEM_PER_CPU": "900",
        "SLURM_CPU_BIND": "mask_cpu:0xf00",
    }.items():
        monkeypatch.setenv(name, value)
    cluster.run(*ONE_FOLD)


def test_only_the_users_own_settings_reach_sbatch(monkeypatch):
    pytest.importorskip("submitit")
    given = {"SLURM_NTASKS": "64", "SLURM_CONF": "site.conf", "SBATCH_ACCOUNT": "mine"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with slurm._outside_any_job():
        assert given.keys() & os.environ.keys() == {"SLURM_CONF", "SBATCH_ACCOUNT"}
    assert given.items() <= os.environ.items()


@pytest.mark.parametrize(
    ("record", "is_requeued"),
    [
        ("JobState=RUNNING\n PreemptEligibleTime=2026-01-01T10:00:00 PreemptTime=2026-01-01T12:00:00", True),
        ("JobState=COMPLETING\n PreemptEligibleTime=2026-01-01T10:00:00 PreemptTime=None", False),
    ],
)
def test_a_preempted_job_requeues_itself_and_a_cancelled_one_does_not(monkeypatch, record, is_requeued):
    run = Mock(return_value=Mock(stdout=record))
    monkeypatch.setattr(subprocess, "run", run)
    slurm._requeue_if_preempted("12")
    assert (run.call_args.args[0] == ["scontrol", "requeue", "12"]) == is_requeued


def test_the_users_resources_replace_ours():
    assert sbatch_options({}, "cuda")["gres"] == "gpu:1"
    options = sbatch_options({"--gpus": "a100:1", "mem_per_cpu": "4G", "exclusive": ""}, "cuda")
    assert options == {
        "time": "1-0",
        "cpus-per-task": "12",
        "gpus": "a100:1",
        "mem-per-cpu": "4G",
        "exclusive": True,
    }


def test_options_that_only_begin_alike_replace_nothing():
    options = sbatch_options({"gres-flags": "enforce-binding", "mem-bind": "local"}, "cuda")
    assert (options["gres"], options["mem"], options["mem-bind"]) == ("gpu:1", "32G", "local")


def test_time_limits_are_read_as_sbatch_reads_them():
    forms = {"90": 90, "90:30": 91, "12:00:00": 720, "1-2": 1560, "1-2:03": 1563, "1-0:0:01": 1441}
    assert {form: minutes_of(form) for form in forms} == forms
    for form in ("1", "12h", "True"):
        with pytest.raises(InputError):
            minutes_of(form)
