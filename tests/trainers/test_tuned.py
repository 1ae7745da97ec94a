"""Our default recipe: its heads for training, its initial weights, and its rate in a short run."""

from pathlib import Path

import pytest
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_gmln import trainers
from nnunet_gmln.architectures import GMLN, HMNet
from nnunet_gmln.results.checkpoints import read_checkpoint
from nnunet_gmln.results.fold import Fold
from nnunet_gmln.trainers.initial_weights import tune_initial_weights
from nnunet_gmln.trainers.training_heads import add_training_heads
from nnunet_gmln.trainers.tuned import rate_for_length
from tests.trainers.test_runs import trained

pytestmark = pytest.mark.usefixtures("without_plots")

REGIONS = LabelManager({"background": 0, "whole": [1, 2], "core": [2]}, [1, 2])
LABELS = LabelManager({"background": 0, "a": 1}, None)


def rate_of(trainer):
    return Fold(Path(trainer.output_folder)).recipe()["settings"]["learning_rate"]


@pytest.mark.parametrize("architecture", [GMLN, HMNet])
def test_training_heads_train_as_nnunets_deep_supervision_and_leave_the_papers_network(
    scratch_lab, architecture
):
    name, patch = architecture.__name__, (13, 18, 16)
    ours, nnunets = (
        trained(
            scratch_lab.trainer(
                f"nnUNetTrainer{name}", scratch_lab.plans(template, patch_size=patch, epochs=1)
            )
        )
        for template in (name.lower(), f"{name.lower()}_deep_supervision")
    )
    assert ours.logger.get_value("train_losses", None) == pytest.approx(
        nnunets.logger.get_value("train_losses", None), abs=1e-5
    )
    images = torch.randn(1, 4, *patch)
    papers = architecture(4, 3).eval()
    weights = read_checkpoint(Fold(Path(ours.output_folder)).final_checkpoint)["network_weights"]
    papers.load_state_dict(weights)
    assert len(weights) == len(papers.state_dict()) + 4
    torch.testing.assert_close(papers(images), ours.network.eval()(images))


def test_no_training_heads_where_they_are_not_wanted(scratch_lab):
    class Shallow(trainers.nnUNetTrainerHMNet):
        def initialize(self):
            self.enable_deep_supervision = False
            super().initialize()

    class Doubled(HMNet):
        def forward(self, x):
            return 2 * super().forward(x)

    for trainer in (
        scratch_lab.trainer(Shallow),
        scratch_lab.trainer(plans=scratch_lab.plans(training_heads=False)),
    ):
        trainer.initialize()
        assert len(trainer.network.decoder.seg_layers) == 1
    assert not add_training_heads(Doubled(4, 3))


def test_a_network_that_a_subclass_brings_is_left_as_it_is(scratch_lab):
    own = HMNet(4, 3)
    bias = own.decoder.seg_layers[0].bias.clone()

    class Building(trainers.nnUNetTrainerHMNet):
        @staticmethod
        def build_network_architecture(plans_manager, configuration_manager, inputs, outputs, deep=True):
            return own

    class Replacing(trainers.nnUNetTrainerHMNet):
        def initialize(self):
            super().initialize()
            self.network = torch.nn.Conv3d(4, 3, 1)
            self.optimizer, self.lr_scheduler = self.configure_optimizers()

    scratch_lab.trainer(Building).initialize()
    assert own.decoder.seg_layers[0].bias.equal(bias)
    assert trained(scratch_lab.trainer(Replacing, scratch_lab.plans(epochs=1))).network.bias.grad.any()


@pytest.mark.parametrize("labels", [REGIONS, LABELS])
@pytest.mark.parametrize("architecture", [GMLN, HMNet])
def test_a_tuned_network_starts_by_predicting_background(architecture, labels):
    torch.manual_seed(0)
    network = architecture(2, 2, auxiliary_heads=True, deep_supervision=True)
    tune_initial_weights(network, labels)
    for logits in network(torch.randn(2, 2, 32, 32, 32)):
        assert 0.001 < labels.apply_inference_nonlin(logits[0])[1].mean() < 0.1


@pytest.mark.parametrize("settings", [{}, {"modality_encoders": False, "graph_interaction": False}])
def test_gmlns_first_tokens_tell_their_octants_apart(settings):
    network = GMLN(1, 2, widths=(64, 32, 32, 32), **settings)
    tune_initial_weights(network, REGIONS)
    embedding = network.encoder.stages[0].embedding
    strongest = set()
    for corner in torch.cartesian_prod(*[torch.tensor([0, 3])] * 3).tolist():
        voxel = torch.zeros(1, 4, 4, 4, embedding.in_channels)
        voxel[(0, *corner)] = 1
        strongest.add(embedding(voxel).view(-1, 8).norm(dim=0).argmax().item())
    assert len(strongest) == 8


def test_only_runs_shorter_than_3000_steps_get_a_higher_rate():
    rates = [rate_for_length(2e-3, steps) for steps in (1, 750, 3000, 250_000)]
    assert rates == [5e-3, 4e-3, 2e-3, 2e-3]


def test_a_rate_that_anyone_has_set_is_not_raised(scratch_lab):
    class Own(trainers.nnUNetTrainerHMNet):
        def __init__(self, plans, configuration, fold, dataset_json, device):
            super().__init__(plans, configuration, fold, dataset_json, device)
            self.initial_lr = 3e-3

    short = {"epochs": 1, "steps_per_epoch": 1}
    default = trained(scratch_lab.trainer(plans=scratch_lab.plans(**short)))
    assert rate_of(default) == default.optimizer.param_groups[0]["lr"] == 7.5e-3
    planned = scratch_lab.trainer(plans=scratch_lab.plans(name="planned", learning_rate=3e-3, **short))
    fine_tuned = scratch_lab.trainer(plans=scratch_lab.plans(name="fine", **short))
    fine_tuned.initialize()
    fine_tuned._start_from(Path(default.output_folder))
    for trainer in (planned, scratch_lab.trainer(Own, scratch_lab.plans(**short)), fine_tuned):
        assert rate_of(trained(trainer)) == trainer.optimizer.param_groups[0]["lr"] == 3e-3
