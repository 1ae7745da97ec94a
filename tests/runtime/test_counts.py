"""The work of a step on a GPU at 2 x 4 x 128^3 in bf16, counted on meta tensors beside the stock U-Net's."""

import pytest
import torch
import torch.nn.functional as F
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss
from torch import nn

from nnunet_gmln.architectures import GMLN, HMNet, ops
from nnunet_gmln.architectures.cost import count_cost
from nnunet_gmln.trainers.optimisers import build_optimiser
from nnunet_gmln.trainers.training_heads import add_training_heads, all_heads, loss_over_heads
from nnunet_gmln.trainers.tuned import TunedTrainer
from tests.runtime.gpu_doubles import Tally


@pytest.fixture(autouse=True)
def flash_attention(monkeypatch):
    """Meta tensors would take the backend that stores the whole attention matrix."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *tensors: flash(*tensors)[0])


def forward_and_backward(network, has_training_heads=False):
    loss = DC_and_BCE_loss({}, {"batch_dice": False, "do_bg": True, "smooth": 1e-5, "ddp": False})
    images = torch.empty(2, 4, 128, 128, 128, device="meta")
    regions = torch.empty(2, 3, 128, 128, 128, device="meta", dtype=torch.bool)
    for _ in range(2):  # the first step also makes the constants
        network.zero_grad()
        with Tally() as tally:
            if has_training_heads:
                with all_heads(network):
                    total = loss_over_heads(loss, network(images.bfloat16()), regions)
            else:
                total = loss(network(images.bfloat16()).float(), regions)
            total.backward()
    return tally


@pytest.fixture(scope="module")
def stock():
    with torch.device("meta"):
        network = PlainConvUNet(
            4, 6, [32, 64, 128, 256, 320, 320], nn.Conv3d, 3, [1, 2, 2, 2, 2, 2], 2, 3, 2,
            conv_bias=True, norm_op=nn.InstanceNorm3d, norm_op_kwargs={"affine": True},
            nonlin=nn.LeakyReLU, nonlin_kwargs={"inplace": True},
        )  # fmt: skip

    for module in network.modules():
        if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            module.bfloat16()  # as autocast would, which the meta device lacks
    tally = forward_and_backward(network)
    assert tally.peak == pytest.approx(4.4 * 2**30, rel=0.05)  # as measured on an H100
    return tally


@pytest.mark.parametrize(
    ("architecture", "form", "has_training_heads", "launches"),
    [
        (GMLN, "triton", True, 1500),
        (HMNet, "triton", True, 2500),
        (GMLN, "gpu", True, 1700),
        (HMNet, "gpu", False, 3300),
        (HMNet, "gpu", True, 3400),
    ],
)
def test_launches_bytes_and_memory(architecture, form, has_training_heads, launches, stock):
    if form == "triton":
        pytest.importorskip("triton")
    network = architecture(4, 3).to("meta")
    with ops.forced_form(form):
        ours = forward_and_backward(network, has_training_heads and add_training_heads(network))
    assert 1000 < ours.launches <= launches
    assert ours.moved <= stock.moved
    assert ours.peak <= 0.6 * stock.peak


@pytest.mark.parametrize("architecture", [GMLN, HMNet])
def test_muons_launches(architecture, monkeypatch):
    # As on a GPU, the gradients are clipped together.
    monkeypatch.setattr(torch.nn.utils.clip_grad, "_has_foreach_support", lambda *_: True)
    network = architecture(4, 3, auxiliary_heads=True).to("meta")
    for parameter in network.parameters():
        parameter.grad = torch.empty_like(parameter)
    optimiser = build_optimiser(network, TunedTrainer.default_recipe)
    optimiser.precision, optimiser.found_inf = torch.bfloat16, torch.zeros((), device="meta")
    for _ in range(2):
        with Tally() as tally:
            optimiser.step()
    assert 50 < tally.launches < 300


def test_the_cost_is_that_of_the_form_that_runs():
    lean, wide = (count_cost(HMNet(4, 3), (4, 64, 64, 64), form) for form in ("cpu", "gpu"))
    assert wide.multiply_accumulates > 2 * lean.multiply_accumulates
