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
from nnunet_gmln.plans_templates.recipe import Recipe
from nnunet_gmln.trainers.losses import PartlyLabelledLoss, confusion_counts
from nnunet_gmln.trainers.optimisers import Muon, build_optimiser, learning_rate_at
from nnunet_gmln.trainers.step import Steps

LABELS = LabelManager({"background": 0, "a": 1, "b": 2, "ignore": 3}, None)


def stock_loss():
    return DC_and_CE_loss(
        {"do_bg": False, "ddp": False}, {}, ignore_label=3, dice_class=MemoryEfficientSoftDiceLoss
    )


def steps_for(network, optimizer="muon", precision=torch.float32, report=print):
    optimiser = build_optimiser(network, Recipe(optimizer=optimizer))
    return Steps(
        network, PartlyLabelledLoss(stock_loss()), optimiser, LABELS, precision=precision, report=report
    )


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv3d(1, 16, 3, padding=1), nn.BatchNorm3d(16), nn.Conv3d(16, 3, 1))


def batch(side=4):
    return torch.randn(2, 1, side, side, side), torch.randint(4, (2, 1, side, side, side), dtype=torch.int16)


def test_muon_is_torchs_muon_for_kernels_and_adamw_for_the_rest():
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
    optimisers = [
        Muon(network, 0.01, 0.05),
        torch.optim.Muon(matrices, 0.01, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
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
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(others, copies)
    for index, matrix in enumerate(matrices):  # torch's iterates in bfloat16
        assert (as_matrix(index, network[index].weight) - matrix).norm() < 0.03 * (
            matrix - start[index]
        ).norm()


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
            steps.set_learning_rate(0.01)
            assert not steps.train(images, target)[1]
    torch.testing.assert_close(disturbed.state_dict(), clean.state_dict(), rtol=0, atol=0)
    assert not torch.equal(clean[0].weight, small_network()[0].weight)


def test_fp16_lowers_its_scale_until_steps_succeed():
    steps = steps_for(small_network(), precision=torch.float16)
    steps.scaler = torch.GradScaler("cpu", init_scale=2.0**24)
    steps.set_learning_rate(0.01)
    skips = [bool(steps.train(*batch())[1]) for _ in range(14)]
    assert skips[0] and not skips[-1]
    assert steps.scaler.get_scale() == 2.0 ** (24 - sum(skips))


def test_no_step_waits_for_the_device():
    class RefuseWaiting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), (
                func
            )
            return func(*args, **(kwargs or {}))

    steps, tensors = steps_for(GMLN(1, 3)), batch(16)
    with ops.forced_form("gpu"), RefuseWaiting():
        assert len(steps.train(*tensors)) == len(steps.validate(*tensors)) == 2


def test_training_goes_on_where_compiling_fails(monkeypatch):
    def broken(*_):
        raise RuntimeError("no compiler")

    compile_with = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda module, **options: compile_with(module, backend=broken, **options)
    )
    log = []
    steps = steps_for(small_network(), report=log.append)
    steps.compile(with_loss=True)
    assert all(steps.train(*batch())[0].isfinite() for _ in range(2))
    assert len(log) == 1 and "no compiler" in log[0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graphs_and_kernels_on_the_gpu():
    from nnunet_gmln.experiments.gpu_check import check

    verdicts = check(torch.device("cuda"), (64, 64, 64), ["graphs,triton"])
    assert [verdict.problem for verdict in verdicts] == [None] * 4
