"""A trial passes half precision and recorded graphs, and names one wrong layer."""

import gc
import weakref
from copy import deepcopy
from functools import cache

import pytest
import torch

from nnunet_gmln.architectures.ops import convolution
from nnunet_gmln.diagnostics.trial_table import workloads
from nnunet_gmln.errors import InputError
from nnunet_gmln.runtime import choice, examination
from nnunet_gmln.runtime.agreement import disagreement, reference_from
from nnunet_gmln.runtime.choice import Choice
from nnunet_gmln.runtime.hardware import has_bf16
from nnunet_gmln.runtime.paths import SINGLE, VARIABLE, RunPath
from nnunet_gmln.runtime.runner import Runner
from nnunet_gmln.runtime.verdicts import Outcome, Verdict
from nnunet_gmln.trainers import step
from nnunet_gmln.trainers.step import Steps
from nnunet_gmln.trainers.stepper import Stepper
from tests.lab import CPU
from tests.runtime.gpu_doubles import PlayedGraph, played_graphs

BF16, GRAPHS = RunPath("bf16"), RunPath(graphs=True)
needs_bf16 = pytest.mark.skipif(not has_bf16(CPU), reason="needs a processor with bf16")


@pytest.fixture(autouse=True)
def fewest_calls(monkeypatch):
    monkeypatch.setattr(examination, "_SECONDS_TO_SETTLE", 0)
    monkeypatch.setattr(examination, "_WARM_UP_CALLS", 0)


@cache
def step_and_reference(network):
    workload = dict(workloads(network, CPU, (32, 16, 32)))["training"]
    return workload, examination.examine(deepcopy(workload), SINGLE, None)[1]


def problem(network, path, spoil=lambda _: None):
    workload, reference = step_and_reference(network)
    workload = deepcopy(workload)
    spoil(workload)
    return examination.examine(workload, path, reference)[0].problem


@needs_bf16
@pytest.mark.parametrize("network", ["GMLN", "HMNet"])
def test_bf16_agrees(network):
    assert problem(network, BF16) is None


@pytest.mark.parametrize("factor", [0, 2, -1, torch.nan])
@pytest.mark.parametrize(
    ("network", "layer"),
    [
        ("GMLN", "encoder.stages.3.blocks.1.feed_forward.1.weight"),
        ("HMNet", "encoder.stages.2.fusion.paths.1.0.0.0.weight"),
    ],
)
def test_one_wrong_gradient_is_named(network, layer, factor):
    def spoil(workload):
        workload.network.get_parameter(layer).register_hook(lambda gradient: factor * gradient)

    assert problem(network, SINGLE, spoil).startswith(f"the gradient of {layer} is ")


@needs_bf16
def test_onednns_garbage_on_a_small_grid_is_caught(monkeypatch):
    x, weight = torch.ones(2, 2, 2, 2, 32), torch.ones(32, 16, 3, 3, 3, requires_grad=True)
    (exact,) = torch.autograd.grad(convolution.conv(x, weight, groups=2).sum(), weight)
    assert torch.equal(
        torch.autograd.grad(convolution.conv(x.bfloat16(), weight, groups=2).sum(), weight)[0], exact
    )
    # A depthwise layer on such a grid then runs as this grouped convolution, unguarded.
    monkeypatch.setattr(convolution, "trips_onednn", lambda *_: False)
    if torch.equal(
        torch.autograd.grad(convolution.conv(x.bfloat16(), weight, groups=2).sum(), weight)[0], exact
    ):
        pytest.skip("this oneDNN is right")
    assert "the gradient of" in problem("GMLN", BF16)


@pytest.fixture
def graphs(monkeypatch):
    with played_graphs():
        yield


@pytest.mark.parametrize("network", ["GMLN", "HMNet"])
def test_a_recorded_step_follows_the_batch_the_rate_and_the_weights(graphs, network, monkeypatch):
    monkeypatch.setattr(examination, "_WARM_UP_CALLS", 1)
    before = PlayedGraph.replays
    assert problem(network, GRAPHS) is None
    assert PlayedGraph.replays - before == 5


def test_a_recording_that_freezes_the_rate_is_caught(graphs, monkeypatch):
    monkeypatch.setattr(step, "set_rate", lambda *_: None)  # so the recording gets a Python number
    assert problem("HMNet", GRAPHS) == "the size of the update is off by 100%"


def test_a_loss_that_is_changed_in_place_is_recorded_again(graphs, monkeypatch):
    monkeypatch.setenv(VARIABLE, "graphs")
    monkeypatch.setattr(choice, "GPU_WORDS", ())
    workload = deepcopy(step_and_reference("HMNet")[0])
    stepper, batch = (
        Stepper(lambda: 10, print, bool),
        {"data": workload.batch[0], "target": workload.batch[1]},
    )
    *_, recorded = (stepper.validate(workload.learner, batch)["loss"] for _ in range(5))
    workload.learner.loss.weight_ce = workload.learner.loss.weight_dice = 2
    torch.testing.assert_close(stepper.validate(workload.learner, batch)["loss"], 2 * recorded)


def test_stopping_frees_the_recordings_without_the_collector(graphs):
    workload = deepcopy(step_and_reference("HMNet")[0])
    runner = Runner(Choice([GRAPHS], ""), lambda path: Steps(workload.learner, path), print)
    for _ in range(4):
        runner.run(lambda steps: steps.validate(*workload.batch))
    recording = runner.run(lambda steps: weakref.ref(steps._validate._graph))
    gc.disable()
    try:
        runner.stop()
        assert recording() is None
    finally:
        gc.enable()


def test_a_broken_recording_ends_the_process_and_is_not_chosen_again(graphs):
    workload = deepcopy(step_and_reference("HMNet")[0])
    workload.learner.loss.register_forward_hook(lambda _, __, loss: loss + loss.item())
    verdict = Verdict(workload)
    verdict.record(GRAPHS, Outcome(seconds=1))
    runner = Runner(Choice([GRAPHS, SINGLE], "", verdict), lambda path: Steps(workload.learner, path), print)
    with pytest.raises(InputError, match=r"capturing.*--c"):
        for _ in range(4):
            runner.run(lambda steps: steps.validate(*workload.batch))
    assert "capturing" in Verdict(workload).get(GRAPHS).problem and gc.isenabled()


def test_a_bias_without_a_gradient_is_judged_by_its_layers_weights():
    def gradients(bias):
        return {
            "the gradient of conv.weight": torch.tensor([7e-2]),
            "the gradient of conv.bias": torch.tensor([bias]),
        }

    reference = reference_from(gradients(1e-7), [gradients(1.9e-7)])
    assert disagreement(gradients(8e-5), reference) is None
    assert "conv.bias" in disagreement(gradients(1e-2), reference)
