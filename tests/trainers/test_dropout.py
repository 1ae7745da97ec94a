"""Training with channels dropped, and the model that it gives."""

from collections import Counter

import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_gmln.errors import InputError
from nnunet_gmln.results.bundle import write_bundle
from nnunet_gmln.results.loading import load_model
from nnunet_gmln.trainers.data.dropout import drop_channels
from tests.lab import CPU
from tests.runtime.gpu_doubles import Waits, fake_gpu
from tests.trainers.test_runs import trained

pytestmark = pytest.mark.usefixtures("without_plots")


def test_some_channels_and_never_all_are_dropped_from_that_share_of_patches():
    images = torch.ones(6000, 4, 1, 1, 2)
    drop_channels(images, 0.3, np.random.default_rng(0))
    dropped = (images == 0).flatten(2)
    assert torch.equal(dropped.all(2), dropped.any(2))
    counts = Counter(dropped.all(2).sum(1).tolist())
    assert counts == pytest.approx({0: 4200, 1: 600, 2: 600, 3: 600}, abs=90)
    assert dropped.all(2).sum(0).tolist() == pytest.approx([900] * 4, abs=90)


def test_dropping_does_not_wait_for_the_device():
    with fake_gpu(), Waits() as waits:
        drop_channels(torch.empty(2, 4, 8, 8, 8, device="cuda"), 1, np.random.default_rng(0))
    assert not waits.ops


def test_one_channel_cannot_be_dropped(scratch_lab):
    described = scratch_lab.dataset_json | {"channel_names": {"0": "T1ce"}}
    with pytest.raises(InputError, match="two channels"):
        scratch_lab.trainer(plans=scratch_lab.plans(channel_dropout=0.5), dataset_json=described).initialize()


def test_the_model_knows_it_wherever_it_is_loaded(scratch_lab, tmp_path):
    run = scratch_lab.trainer("nnUNetTrainerGMLN", scratch_lab.plans(epochs=1, channel_dropout=1))
    step, absent = run.train_step, []
    run.train_step = lambda batch: absent.extend(batch["data"].flatten(2).eq(0).all(2).sum(1)) or step(batch)
    trained(run)
    assert len(absent) == 4 and all(1 <= count <= 3 for count in absent)

    write_bundle(load_model(run.output_folder_base), tmp_path / "bundle")
    model, stocks = load_model(tmp_path / "bundle"), nnUNetPredictor(device=CPU)
    stocks.initialize_from_trained_model_folder(run.output_folder_base, [0])
    assert model.accepts_missing_channels
    for network in (run.network, model.network("0"), stocks.network):
        assert network.encoder.stem.expects_absent_channels
    without = load_model(scratch_lab.model())
    assert not (without.accepts_missing_channels or without.network("0").encoder.stem.expects_absent_channels)
    with pytest.raises(InputError, match="channel_dropout changed"):
        scratch_lab.trainer("nnUNetTrainerGMLN", fold=1).on_train_start()
