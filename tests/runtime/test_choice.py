"""Which paths are tried, chosen and remembered, with the outcomes of a GPU's trials given."""

import os
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import sleep, time
from types import SimpleNamespace

import pytest
import torch

from nnunet_gmln.architectures import HMNet
from nnunet_gmln.errors import InputError
from nnunet_gmln.runtime import choice, verdicts
from nnunet_gmln.runtime.inference import Tiles
from nnunet_gmln.runtime.paths import VARIABLE
from nnunet_gmln.runtime.verdicts import CACHE_VARIABLE, Outcome, cache_folder
from nnunet_gmln.trainers import stepper
from tests.runtime.gpu_doubles import GPU, patched_cuda

NETWORK = HMNet(4, 3)
LONG = 250_000
SPEED_UPS = {"bf16": 2, "fp16": 2, "graphs": 2, "lean": 0.7, "triton": 1.2, "compile": 1.5}


class OnGpu(Tiles):
    trains, device = True, GPU

    def __init__(self, side=128):
        super().__init__(NETWORK, torch.empty(2, 4, side, side, side, device="meta"))


@pytest.fixture
def gpu(monkeypatch):
    """`tried` lists the trials, and `problems` gives the outcome of each path that has a certain word."""
    state = SimpleNamespace(tried=[], problems={}, name="H100")

    def run(_, path, time_limit):
        sleep(0.01)
        state.tried.append(str(path))
        for word in state.problems.keys() & path.words:
            return state.problems[word]
        seconds = 0.2 / torch.tensor([SPEED_UPS.get(word, 1.0) for word in path.words]).prod().item()
        return Outcome(seconds=seconds, start_up=150 if path.compile else 5)

    monkeypatch.setattr(choice.Trial, "run", run)
    monkeypatch.setattr(choice, "find_spec", lambda _: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 9)
    with patched_cuda(get_device_capability=(9, 0), get_device_name=lambda _: state.name):
        yield state


def chosen(calls=LONG, workload=None):
    return [str(path) for path in choice.choose(workload or OnGpu(), calls, print).paths]


@pytest.mark.parametrize(
    ("calls", "best", "trials"),
    [(10, "bf16", 0), (5000, "bf16,triton,graphs", 4), (LONG, "bf16,triton,compile,graphs", 6)],
)
def test_a_longer_job_tries_more(gpu, calls, best, trials):
    assert (chosen(calls)[0], len(gpu.tried)) == (best, trials)


def test_slow_trials_wait_for_a_run_to_get_going(gpu, monkeypatch):
    monkeypatch.setattr(stepper, "TrainingStep", lambda *_: OnGpu())
    monkeypatch.setattr(stepper, "_on_device", lambda *_: [])
    monkeypatch.setattr(stepper, "Steps", lambda _, path: SimpleNamespace(train=lambda: (str(path), False)))
    learner, log = SimpleNamespace(device=GPU, loss=None, optimizer=SimpleNamespace(param_groups=[])), []
    steps = stepper.Stepper(lambda: LONG, log.append, bool)
    paths = Counter(steps.train(learner, {})["loss"] for _ in range(3000))
    assert paths == {"bf16,triton,graphs": 2499, "bf16,triton,compile,graphs": 501}
    assert [line.split(":")[0] for line in log if "runs as" in line] == [
        f"Training runs as {path}" for path in paths
    ]


def test_a_verdict_is_stored_for_one_device_and_shape(gpu):
    first = chosen()
    gpu.tried.clear()
    assert chosen() == first and first[-1] == "bf16"
    assert chosen(100)[0] == "bf16,triton,graphs"  # compiling is known to be faster, but would not repay
    assert not gpu.tried
    assert chosen(10, OnGpu(96)) == ["bf16"]
    gpu.name = "A100"
    assert chosen(10) == ["bf16"]


def test_folds_that_start_together_share_one_trial(gpu):
    with ThreadPoolExecutor(3) as folds:
        first, *others = folds.map(chosen, [LONG] * 3)
    assert others == [first] * 2 and len(gpu.tried) == 6


def test_ranks_take_the_best_path_that_passed_on_all(gpu, monkeypatch):
    def gather(rankings, own, _):
        rankings[:] = own, [path for path in own if not path.compile]

    ranks = SimpleNamespace(
        is_initialized=lambda: True, get_world_size=lambda: 2, all_gather_object=gather,
        new_group=lambda **_: None, destroy_process_group=lambda _: None,
    )  # fmt: skip
    monkeypatch.setattr(choice, "dist", ranks)
    assert chosen() == ["bf16,triton,graphs"]


def test_a_failure_is_named_and_tried_again_after_a_day(gpu, monkeypatch):
    gpu.problems = {
        "triton": Outcome(problem="wrong", disagrees=True),
        "compile": Outcome(problem="no compiler"),
    }
    made = choice.choose(OnGpu(), LONG, print)
    assert str(made.paths[0]) == "bf16,graphs"
    assert "not bf16,triton,graphs: wrong; not bf16,compile,graphs: no compiler" in made.reason
    gpu.tried.clear()
    monkeypatch.setattr(verdicts, "time", lambda: time() + 25 * 3600)
    chosen()
    assert gpu.tried == ["fp32", "bf16,compile,graphs"]


def test_a_plain_path_that_is_wrong_is_not_even_fallen_back_on(gpu):
    gpu.problems = {"bf16": Outcome(problem="wrong", disagrees=True)}
    paths = chosen()
    assert (paths[0], paths[-1]) == ("fp16,triton,compile,graphs", "fp32") and "bf16" not in str(paths)


def test_without_a_reference_the_plain_path_runs(gpu):
    gpu.problems = {"fp32": Outcome(problem="out of memory")}
    assert (chosen(), gpu.tried) == (["bf16"], ["fp32"])


def test_a_stored_path_that_this_job_cannot_use_is_passed_over(gpu, monkeypatch):
    chosen()
    workload = OnGpu()
    workload.ruled_out["graphs"] = "it has ranks"
    monkeypatch.setenv("nnUNet_compile", "false")
    assert chosen(workload=workload)[0] == "bf16,triton"


@pytest.mark.parametrize(
    ("value", "paths"),
    [
        ("none", ["bf16"]),
        ("fp32", ["fp32"]),
        ("Compile, graphs", ["bf16,compile,graphs", "bf16,graphs", "bf16"]),
        ("all", ["bf16,triton,compile,graphs", "bf16,triton,graphs", "bf16,graphs", "bf16"]),
    ],
)
def test_the_variable_forces_a_path(gpu, monkeypatch, value, paths):
    monkeypatch.setenv(VARIABLE, value)
    assert chosen() == paths and not gpu.tried


@pytest.mark.parametrize(("value", "cause"), [("graph", "names 'graph'"), ("bf16,fp16", "only one")])
def test_a_misspelt_variable_is_refused(gpu, monkeypatch, value, cause):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(InputError, match=cause):
        chosen()


def test_a_damaged_verdict_is_made_anew(gpu):
    expected = chosen()
    (stored,) = Path(os.environ[CACHE_VARIABLE]).glob("*.json")
    stored.write_bytes(stored.read_bytes()[:50])
    assert chosen() == expected and len(gpu.tried) == 12


def test_a_home_that_cannot_be_written(gpu, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.delenv(CACHE_VARIABLE)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert cache_folder().parent == tmp_path
    assert chosen() == chosen() and len(gpu.tried) == 6
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file"))
    assert cache_folder() is None and chosen()[0] == "bf16,triton,compile,graphs"
