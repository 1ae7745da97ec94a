"""Whole runs with real trials in real children. Whatever a fast path does there, the run finishes."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from nnunet_gmln import trainers
from nnunet_gmln.runtime import choice
from nnunet_gmln.runtime.choice import TIME_LIMIT_VARIABLE
from nnunet_gmln.runtime.paths import SINGLE, VARIABLE
from nnunet_gmln.trainers import fast


def trainer_with(fault):
    """The classes are local, so a child gets them by value, as it does a user's."""

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Conv3d(4, 16, 1), nn.Conv3d(16, 3, 1)

        def forward(self, x):
            hidden = self.first(x)
            if hidden.dtype == torch.float32:
                if not torch.compiler.is_compiling():
                    sum(range(2_000_000))  # so that bf16 is faster on any processor
            elif fault == "wrong gradient":
                hidden = 3 * hidden - 2 * hidden.detach()
            elif fault == "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            elif fault == "hang":
                time.sleep(3600)
            elif fault == "memory":
                raise torch.OutOfMemoryError("Tried to allocate 80 GiB")
            return self.last(hidden.relu())

    class Trainer(trainers.nnUNetTrainerHMNet):
        build_network_architecture = staticmethod(lambda plans_manager, *_: Network())

        def steps_to_come(self):
            return 10**9

    return Trainer


@pytest.fixture
def train(scratch_lab, monkeypatch):
    monkeypatch.setattr(fast, "plot_progress", lambda *_: None)
    monkeypatch.setattr(choice, "has_bf16", lambda _: True)

    def run(fault, fold=0):
        trainer = scratch_lab.trainer(trainer_with(fault), fold=fold)
        trainer.run_training()
        assert Path(trainer.output_folder, "checkpoint_final.pth").is_file()
        assert trainer._progress.skipped_steps == 0
        return Path(trainer.log_file).read_text()

    return run


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("wrong gradient", "not bf16: the gradient of first."),
        ("crash", "not bf16: it crashed (Segmentation fault"),
        ("hang", "not bf16: no answer within 15 s"),
        ("memory", "not bf16: OutOfMemoryError: Tried to allocate 80 GiB"),
    ],
)
def test_a_fault_costs_speed_and_is_logged(train, monkeypatch, fault, cause):
    run = choice.Trial.run
    if fault == "hang":
        monkeypatch.setattr(
            choice.Trial, "run", lambda self, p, limit: run(self, p, 300 if p == SINGLE else limit)
        )
        monkeypatch.setenv(TIME_LIMIT_VARIABLE, "15")
    log = train(fault)
    assert "Training runs as fp32:" in log and cause in log
    assert not any("runtime.trial" in " ".join(child.cmdline()) for child in psutil.Process().children())


def test_without_a_compiler_the_next_best_path_runs_and_other_folds_know(train, monkeypatch, tmp_path):
    hopeful = [prospect._replace(gain=0.3, seconds=20) for prospect in choice._PROSPECTS["cpu"]]
    monkeypatch.setitem(choice._PROSPECTS, "cpu", hopeful)
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    first, second = train(None), train(None, fold=1)
    for log in (first, second):
        assert "Training runs as bf16:" in log and "not bf16,compile:" in log and "compiler" in log
    assert first.count("Trying") == 3 and "Trying" not in second and "a stored trial" in second


def test_a_forced_path_that_fails_in_the_job_gives_way(train, monkeypatch, broken_compiler):
    monkeypatch.setenv(VARIABLE, "compile,graphs")
    log = train(None)
    assert "without graphs: that is for GPUs" in log
    assert log.count("Going on with fp32, since fp32,compile failed") == 1 and "no compiler" in log
