"""Prediction's choice of a path, also behind nnU-Net's own predictor."""

import pickle
import time
from copy import deepcopy

import pytest
import torch
from torch import nn

from nnunet_gmln.architectures import HMNet
from nnunet_gmln.runtime import choice
from nnunet_gmln.runtime.inference import Inference, attach, detach
from nnunet_gmln.runtime.paths import VARIABLE
from tests.runtime.gpu_doubles import PlayedGraph, played_graphs

TILE = torch.randn(1, 1, 8, 8, 8, generator=torch.Generator().manual_seed(0))


class SlowInSinglePrecision(nn.Conv3d):
    def __init__(self):
        super().__init__(1, 3, 1)
        self.calls = []

    def forward(self, x):
        y, until = super().forward(x), time.thread_time() + 0.2
        self.calls.append(y.dtype)
        while y.dtype == torch.float32 and time.thread_time() < until:
            pass
        return y


@pytest.fixture(autouse=True)
def tiles_of_a_second(monkeypatch):
    monkeypatch.setattr(choice, "has_bf16", lambda _: True)
    monkeypatch.setattr(choice, "_guessed_seconds", lambda _: 1)


def predict(network, tiles):
    inference, network.calls = Inference(print), []
    inference.expect(tiles)
    return [inference(network, TILE) for _ in range(tiles)]


def test_a_trial_costs_one_pass_and_only_a_job_that_repays_it():
    network = SlowInSinglePrecision()
    exact, _ = predict(network, 2)
    assert network.calls == [torch.float32] * 2
    results = predict(network, 10)
    assert network.calls == [torch.float32] + [torch.bfloat16] * 10
    assert all(torch.equal(result, results[0]) for result in results) and results[0].dtype == torch.float32
    torch.testing.assert_close(results[0], exact, atol=0.05, rtol=0)
    predict(network, 2)
    assert network.calls == [torch.bfloat16] * 2


def test_a_job_of_unknown_length_chooses_again_as_it_grows(monkeypatch):
    monkeypatch.setattr(choice, "_guessed_seconds", lambda _: 0.06)
    network, log = SlowInSinglePrecision().eval(), []
    inference = Inference(log.append)
    for _ in range(20):
        inference(network, TILE)
    assert [line.split(":")[0] for line in log] == ["Prediction runs as fp32", "Prediction runs as bf16"]


def test_nnunets_predictor_gets_half_precision_on_a_cpu_only_by_request(monkeypatch):
    monkeypatch.setattr(choice, "_guessed_seconds", lambda _: 0.06)
    network, log = SlowInSinglePrecision().eval(), []
    attach(network, log.append).expect(1000)
    with torch.inference_mode():
        network(TILE)
        monkeypatch.setenv(VARIABLE, "bf16")
        network(TILE)
    assert network.calls == [torch.float32, torch.bfloat16]
    assert [line.split(":")[0] for line in log] == ["Prediction runs as fp32", "Prediction runs as bf16"]


def test_an_attached_network_still_trains_copies_and_pickles(monkeypatch):
    monkeypatch.setenv(VARIABLE, "fp32")
    network = HMNet(1, 2)
    keys = list(network.state_dict())
    attach(network)
    assert network(TILE).requires_grad and list(network.state_dict()) == keys
    for copy in (deepcopy(network), pickle.loads(pickle.dumps(network))):
        copy.decoder.seg_layers[0].bias.data += 1
        with torch.inference_mode():
            torch.testing.assert_close(copy.eval()(TILE), network.eval()(TILE) + 1)
    assert "forward" not in vars(detach(network))


def test_an_overflow_is_no_damage(monkeypatch):
    monkeypatch.setenv(VARIABLE, "fp16")
    network, log = nn.Conv3d(1, 1, 1), []
    nn.init.constant_(network.weight, 1e5)
    torch.testing.assert_close(Inference(log.append)(network, TILE), network(TILE))
    assert "overflow in half precision" in log[-1]
    nn.init.constant_(network.weight, torch.nan)
    assert Inference(print)(network, TILE).isposinf().all()


def test_prediction_goes_on_where_compiling_fails(monkeypatch, broken_compiler):
    monkeypatch.setenv(VARIABLE, "compile")
    network, log = nn.Conv3d(1, 1, 1), []
    torch.testing.assert_close(Inference(log.append)(network, TILE), network(TILE))
    assert "no compiler" in log[-1]


def test_recordings_follow_each_fold_and_each_reload(monkeypatch):
    monkeypatch.setenv(VARIABLE, "graphs")
    monkeypatch.setattr(choice, "GPU_WORDS", ())
    folds, inference, before = [nn.Conv3d(1, 2, 3) for _ in range(2)], Inference(print), PlayedGraph.replays
    with played_graphs():
        for _ in range(8):
            for network in folds:
                network.load_state_dict(nn.Conv3d(1, 2, 3).state_dict())
                tile = torch.randn_like(TILE)
                logits = inference(network, tile)
                torch.testing.assert_close(logits, network(tile))
    assert PlayedGraph.replays - before == 10
