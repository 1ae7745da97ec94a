"""The trainer, its loader and the predictor on fake CUDA tensors, which show mixed devices and waits."""

from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from nnunet_gmln import trainers
from nnunet_gmln.architectures import GMLN, HMNet
from nnunet_gmln.prediction import tiles
from nnunet_gmln.prediction.ensemble import Ensemble
from nnunet_gmln.prediction.presets import preset_named
from nnunet_gmln.prediction.rounding import Rounds
from nnunet_gmln.results.loading import load_model
from nnunet_gmln.runtime.paths import VARIABLE
from nnunet_gmln.trainers.data import loader
from nnunet_gmln.trainers.data.cache import HOST_BUDGET_VARIABLE, CaseCache
from tests.runtime.gpu_doubles import GB, GPU, Waits, fake_gpu


class InThisThread:
    """Dispatch modes do not reach other threads."""

    def __init__(self, *_, **__):
        pass

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def on_the_gpu(architecture):
    with torch.device(GPU), patch("torch.tensor", lambda _, **options: torch.zeros((), **options)):
        network = architecture(4, 3)
    network.to = lambda _: network  # fake parameters cannot be moved
    return network


@pytest.mark.parametrize(
    ("architecture", "capability", "forced", "path"),
    [(GMLN, (9, 0), "", "bf16"), (HMNet, (7, 5), "", "fp16"), (HMNet, (9, 0), "triton", "bf16,triton")],
)
def test_no_step_of_the_trainer_waits(scratch_lab, monkeypatch, architecture, capability, forced, path):
    if forced:
        pytest.importorskip("triton")

    class Trainer(getattr(trainers, f"nnUNetTrainer{architecture.__name__}")):
        build_network_architecture = staticmethod(lambda plans_manager, *_: on_the_gpu(architecture))

    def backward(_):
        for parameter in trainer.network.parameters():
            parameter.grad = torch.empty_like(parameter)

    monkeypatch.setenv(VARIABLE, forced)
    monkeypatch.setattr(loader, "ThreadPoolExecutor", InThisThread)
    monkeypatch.setattr(torch.Tensor, "backward", backward)
    with fake_gpu(capability):
        trainer = Trainer(scratch_lab.plans(seed=None), "3d_fullres", 0, scratch_lab.dataset_json, GPU)
        trainer.initialize()
        training, validation = trainer.get_dataloaders()
        with Waits() as waits:
            batches = [next(training) for _ in range(10)]
            results = [trainer.train_step(batches[0]), trainer.validation_step(next(validation))]
    assert not waits.ops
    assert all(value.device == GPU for result in results for value in result.values())
    assert f"Training runs as {path}:" in Path(trainer.log_file).read_text()


@pytest.mark.parametrize("architecture", [GMLN, HMNet])
def test_the_predictor(lab, monkeypatch, architecture):
    real, log = load_model(lab.model()), []
    monkeypatch.setattr(tiles, "compute_gaussian", lambda size, device, **_: torch.empty(size, device=device))
    monkeypatch.setattr(Rounds, "is_too_close_to_call", lambda _: False)  # it needs values
    with fake_gpu(), Waits():
        network = on_the_gpu(architecture).eval()
        facts = {name: getattr(real, name) for name in ("configuration", "plans", "description")}
        model = SimpleNamespace(network=lambda _: network, folds=["0"], **facts)
        image, inside = torch.empty(4, 16, 12, 16), torch.zeros(16, 12, 16, dtype=torch.long)
        logits = Ensemble(model, preset_named("exact"), GPU, log.append).logits(image, inside).logits
    assert (logits.shape, logits.dtype, logits.device.type) == ((3, 16, 12, 16), torch.float32, "cpu")
    assert [line.split(":")[0] for line in log] == ["Prediction runs as fp16"]


class Card:
    """A simulated budget: the steps' memory and the caches' come out of one total."""

    def __init__(self, total):
        self.total, self.steps, self.caches = total, 0, []

    @property
    def free(self):
        return self.total - self.steps - sum(cache.bytes_on["cuda"] for cache in self.caches)

    def start_run(self):
        image = np.broadcast_to(np.float32(0), (4, 512, 512, 256))  # 0.56 GB in the cache
        labels = np.broadcast_to(np.int8(0), (1, 512, 512, 256))
        dataset = SimpleNamespace(load_case=lambda _: (image, labels, None, {"class_locations": {}}))
        cache = CaseCache(dataset, GPU, torch.float16)
        cache._decode = lambda *_: (torch.empty(image.shape).half(), torch.empty(labels.shape[1:]).char())
        self.caches.append(cache)
        self.steps += 5 * GB
        assert self.free >= 0


@pytest.mark.parametrize("gigabytes", [11, 24, 80])
@pytest.mark.parametrize("starts", [(0, 0), (0, 150), (0, 150, 160)])
def test_runs_that_share_a_card_leave_each_other_room(monkeypatch, gigabytes, starts):
    monkeypatch.setenv(HOST_BUDGET_VARIABLE, "0")
    card = Card(gigabytes * GB)
    with fake_gpu(memory=lambda _: (card.free, card.total)):
        for step in range(200):
            for _ in range(starts[: gigabytes // 5].count(step)):
                card.start_run()
            for cache in card.caches:
                cache.share_device()
                cache.case(str(step))
                assert card.free >= 0
        for cache in card.caches:
            assert cache.bytes_on["cuda"] == sum(case.cached_bytes for case in cache._cases.values())
    room = card.total - card.steps
    assert min(room, 8 * GB) <= card.free <= min(room, 10 * GB)  # and what is not needed is used


def test_a_case_that_does_not_fit_after_all_is_read_from_its_file():
    def too_large(_):
        raise torch.OutOfMemoryError

    card = Card(80 * GB)
    with fake_gpu():
        card.start_run()
        (cache,) = card.caches
        cache.share_device()
        cache._decode = lambda *_: (SimpleNamespace(to=too_large), None)
        assert cache.case("a").voxels is None and cache.bytes_on["cuda"] == 0
