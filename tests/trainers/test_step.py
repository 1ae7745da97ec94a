"""Optimisers, schedules, losses and the step, against torch's and nnU-Net's own."""

from copy import deepcopy

import pytest
import torch
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss, get_tp_fp_fn_tn
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_gmln.architectures import GMLN, ops
from nnunet_gmln.diagnostics.trial_table import trial_rows
from nnunet_gmln.plans_templates.recipe import Recipe
from nnunet_gmln.runtime.paths import RunPath
from nnunet_gmln.trainers import optimisers
from nnunet_gmln.trainers.losses import PartlyLabelledLoss, confusion_counts
from nnunet_gmln.trainers.optimisers import Muon, build_optimiser, learning_rate_at
from nnunet_gmln.trainers.step import Learner, Steps

LABELS = LabelManager({"background": 0, "a": 1, "b": 2, "ignore": 3}, None)


def stock_loss():
    return DC_and_CE_loss(
        {"do_bg": False, "ddp": False}, {}, ignore_label=3, dice_class=MemoryEfficientSoftDiceLoss
    )


def steps_for(network, optimizer="muon", precision="fp32", scaler=None):
    optimiser = build_optimiser(network, Recipe(optimizer=optimizer, learning_rate=0.01))
    return Steps(
        Learner(network, PartlyLabelledLoss(stock_loss()), optimiser, LABELS, scaler), RunPath(precision)
    )


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv3d(1, 16, 3, padding=1), nn.BatchNorm3d(16), nn.Conv3d(16, 3, 1))


def batch(side=4):
    return torch.randn(2, 1, side, side, side), torch.randint(4, (2, 1, side, side, side), dtype=torch.int16)


@pytest.mark.parametrize("momentum", [0.95, 0.5])
def test_muon_is_torchs_muon_for_kernels_and_adamw_for_the_rest(momentum):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv3d(2, 16, 3),
        nn.Conv3d(2, 16, 3),
        nn.ConvTranspose3d(4, 128, 2),
        nn.Conv3d(32, 32, 3, groups=32),
        nn.Linear(8, 32),
    )

    def as_matrix(index, tensor):
        return (tensor.transpose(0, 1) if index == 2 else tensor).flatten(1).detach().clone()

    matrices = [nn.Parameter(as_matrix(index, network[index].weight)) for index in range(3)]
    others = [network[3].weight, network[4].weight, network[0].bias]
    copies, start = deepcopy(others), deepcopy(matrices)
    rivals = [
        Muon(network, Recipe(learning_rate=0.01, weight_decay=0.05, muon_momentum=momentum)),
        torch.optim.Muon(
            matrices, 0.01, weight_decay=0.05, momentum=momentum, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(
            [{"params": copies[:2]}, {"params": copies[2:], "weight_decay": 0}], 0.01, weight_decay=0.05
        ),
    ]
    for _ in range(3):
        for parameter in network.parameters():
            parameter.grad = torch.randn_like(parameter)
        for index, matrix in enumerate(matrices):
            matrix.grad = as_matrix(index, network[index].weight.grad)
        for copy, other in zip(copies, others, strict=True):
            copy.grad = other.grad.clone()
        for optimiser in rivals:
            optimiser.step()
    torch.testing.assert_close(others, copies)
    for index, matrix in enumerate(matrices):  # torch's iterates in bfloat16
        assert (as_matrix(index, network[index].weight) - matrix).norm() < 0.03 * (
            matrix - start[index]
        ).norm()


def test_muons_padded_batches_change_no_update(monkeypatch):
    torch.manual_seed(0)
    shapes = [(2, 16, 3, 3, 3, 3), (1, 16, 20), (3, 40, 16), (1, 32, 32)]
    alone = [torch.randn(shape) for shape in shapes]
    together = deepcopy(alone)
    for batch in alone:
        optimisers._orthogonalise_([batch], torch.float32)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    optimisers._orthogonalise_(together, torch.float32)
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


def test_stocks_schedule():
    optimiser = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.01)
    scheduler = PolyLRScheduler(optimiser, 0.01, 1000)
    for epoch in (0, 1, 500, 999):
        scheduler.step(epoch)
        assert learning_rate_at(epoch * 250 + 249, Recipe(), 250) == pytest.approx(
            optimiser.param_groups[0]["lr"]
        )


def test_warm_up_then_polynomial_decay():
    recipe = Recipe(epochs=4, learning_rate=1, schedule="poly", warmup_fraction=0.05)
    rates = [learning_rate_at(step, recipe, 25) for step in range(100)]
    assert rates[:6] == [0.2, 0.4, 0.6, 0.8, 1, 1]
    assert rates[-1] == pytest.approx((1 / 95) ** 0.9)


def test_the_trapezoid_holds_its_rate_for_half_of_the_run():
    recipe = Recipe(epochs=4, learning_rate=1, schedule="trapezoid", warmup_fraction=0.2)
    rates = [learning_rate_at(step, recipe, 25) for step in range(100)]
    assert rates[9] == 0.5 and set(rates[19:61]) == {1}
    assert rates[60:] == pytest.approx([left / 40 for left in range(40, 0, -1)])


@pytest.mark.parametrize(("optimizer", "norm"), [("muon", 1e-3), ("sgd", None)])
def test_only_muon_takes_its_own_gradient_norm(optimizer, norm):
    network = small_network()
    optimiser = build_optimiser(network, Recipe(optimizer=optimizer, muon_gradient_norm=1e-3))
    Steps(Learner(network, PartlyLabelledLoss(stock_loss()), optimiser, LABELS), RunPath()).train(*batch())
    found = nn.utils.get_total_norm([parameter.grad for parameter in network.parameters()]).item()
    assert found == pytest.approx(norm, rel=1e-3) if norm else found > 0.1


@pytest.mark.parametrize("all_ignored", [False, True])
def test_partly_labelled_loss_is_stocks(all_ignored):
    logits, target = torch.randn(2, 3, 4, 4, 4), batch()[1].clamp(min=3 if all_ignored else 0)
    torch.testing.assert_close(PartlyLabelledLoss(stock_loss())(logits, target), stock_loss()(logits, target))


def test_confusion_counts_are_stocks():
    logits, target = torch.randn(2, 3, 4, 4, 4), batch()[1]
    one_hot = torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1)
    expected = get_tp_fp_fn_tn(one_hot, target % 3, (0, 2, 3, 4), target != 3)
    assert torch.equal(confusion_counts(logits, target, LABELS).float(), torch.stack(expected[:3])[:, 1:])

    regions = LabelManager({"background": 0, "ab": [1, 2], "a": [1], "b": [2], "ignore": 3}, [1, 1, 2])
    target = torch.rand(2, 4, 4, 4, 4) < 0.4
    expected = get_tp_fp_fn_tn((logits > 0).long(), target[:, :3], (0, 2, 3, 4), ~target[:, 3:])
    assert torch.equal(confusion_counts(logits, target, regions).float(), torch.stack(expected[:3]))


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "muon"])
def test_a_bad_step_leaves_no_trace(optimizer):
    clean, disturbed = small_network(), small_network()
    clean_steps, disturbed_steps = steps_for(clean, optimizer), steps_for(disturbed, optimizer)
    for images, target in (batch(), batch()):
        assert disturbed_steps.train(images * torch.nan, target)[1]
        for steps in (clean_steps, disturbed_steps):
            assert not steps.train(images, target)[1]
    torch.testing.assert_close(disturbed.state_dict(), clean.state_dict(), rtol=0, atol=0)
    assert not torch.equal(clean[0].weight, small_network()[0].weight)


def test_fp16_lowers_its_scale_until_steps_succeed():
    scaler = torch.GradScaler("cpu", init_scale=2.0**24)
    steps = steps_for(small_network(), precision="fp16", scaler=scaler)
    skips = [bool(steps.train(*batch())[1]) for _ in range(14)]
    assert skips[0] and not skips[-1]
    assert scaler.get_scale() == 2.0 ** (24 - sum(skips))


def test_no_step_waits_for_the_device():
    class RefuseWaiting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), (
                func
            )
            return func(*args, **(kwargs or {}))

    steps, tensors = steps_for(GMLN(1, 3)), batch(16)
    with ops.forced_form("gpu"), RefuseWaiting():
        assert (len(steps.train(*tensors)), len(steps.validate(*tensors))) == (2, 3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graphs_and_kernels_on_the_gpu():
    rows = list(trial_rows(torch.device("cuda"), (64, 64, 64), ["graphs,triton"], print))
    assert [row.outcome.problem for row in rows] == [None] * 12
