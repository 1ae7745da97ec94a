"""The fast networks against the papers' literal equations, in double precision."""

from copy import deepcopy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from nnunet_gmln.architectures import GMLN, HMNet, ops
from nnunet_gmln.architectures.layers import BatchRenorm
from tests.architectures import literal

LITERAL = {GMLN: literal.gmln, HMNet: literal.hmnet}
ABLATIONS = [
    (GMLN, {"modality_encoders": False, "graph_interaction": False, "refined_upsampling": False}),
    (GMLN, {"modality_encoders": False, "refined_upsampling": False}),
    (GMLN, {"graph_interaction": False, "refined_upsampling": False, "skip": True}),
    (GMLN, {"graph_interaction": False, "refined_upsampling": False}),
    (HMNet, {"block": "bottleneck", "fusion": "plain", "blocks_per_stage": 2, "skip": False}),
    (HMNet, {"block": "shuffle", "fusion": "separable", "stem_stride": 4}),
    (HMNet, {"block": "dense"}),
    (GMLN, {"widths": (64, 32, 96, 64), "depths": (1, 3, 1, 1)}),
    (HMNet, {"widths": (48, 16, 80, 96), "blocks_per_stage": (2, 1, 1, 2)}),
]


def perturbed(architecture, channels, classes, **settings):
    """Fresh norms scale by 1 and shift by 0, which would hide mistakes."""
    torch.manual_seed(0)
    network = architecture(
        channels, classes, auxiliary_heads=True, deep_supervision=True, **settings
    ).double()
    with torch.no_grad():
        for tensor in network.state_dict().values():
            if tensor.ndim == 1:
                tensor.add_(0.2 * torch.rand_like(tensor))
    return network


def assert_equal_to_literal(network, settings, x, form):
    reference = deepcopy(network)
    x.requires_grad_()
    with ops.forced_form(form):
        actual = network(x)
        directions = [torch.randn_like(y) / y.numel() ** 0.5 for y in actual]
        gradients = torch.autograd.grad(actual, [x, *network.parameters()], directions)
    expected = LITERAL[type(network)](reference, x, **settings)
    expected_gradients = torch.autograd.grad(expected, [x, *reference.parameters()], directions)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
    torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=1e-9)
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("form", ["cpu", "gpu"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("architecture", [GMLN, HMNet])
def test_outputs_gradients_and_running_statistics(architecture, training, form):
    network = perturbed(architecture, 2, 3).train(training)
    assert_equal_to_literal(network, {}, torch.randn(2, 2, 13, 30, 16, dtype=torch.float64), form)


@pytest.mark.parametrize("architecture", [GMLN, HMNet])
def test_large_batches_keep_less_for_the_same_gradients(architecture, monkeypatch):
    network, x = perturbed(architecture, 2, 3), torch.randn(2, 2, 16, 16, 32, dtype=torch.float64)

    def kept_volumes():
        kept = {}

        def note(tensor):
            if tensor.numel() > x.numel():
                kept[tensor.untyped_storage().data_ptr()] = tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
            network(x)
        return len(kept)

    in_a_small_batch = kept_volumes()
    monkeypatch.setattr(ops.memory, "_LARGE_BATCH", 1)
    assert kept_volumes() < in_a_small_batch
    assert_equal_to_literal(network, {}, x, "cpu")


@pytest.mark.parametrize(("architecture", "settings"), ABLATIONS)
def test_ablations(architecture, settings):
    network = perturbed(architecture, 3, 5, **settings)
    assert_equal_to_literal(network, settings, torch.randn(1, 3, 16, 10, 20, dtype=torch.float64), "cpu")


def test_renorm_leaves_group_norms_to_the_blocks_and_counts_each_batch_once(monkeypatch):
    monkeypatch.setattr(ops.memory, "_LARGE_BATCH", 1)
    network = HMNet(2, 3, block="dense", renorm=True)
    network(torch.randn(2, 2, 16, 16, 32)).sum().backward()
    for name, layer in HMNet(2, 3, block="dense").named_modules():
        if isinstance(layer, torch.nn.GroupNorm):
            norm = network.get_submodule(name)
            assert norm.relu == layer.relu and isinstance(norm, BatchRenorm) != (".blocks." in name)
            assert getattr(norm, "steps", 1) == 1


@pytest.mark.parametrize("form", ["cpu", "gpu"])
def test_gmlns_skip(form):
    network, x = perturbed(GMLN, 2, 3, skip=True), torch.randn(1, 2, 16, 10, 20, dtype=torch.float64)
    assert_equal_to_literal(network, {"skip": True}, x, form)
    network.eval()
    with torch.inference_mode(), ops.forced_form(form):
        torch.testing.assert_close(network(x), literal.gmln(network, x, skip=True), rtol=0, atol=1e-9)


@pytest.mark.parametrize("expected", [True, False])
def test_absent_channels_leave_the_graph_only_where_they_are_expected(expected):
    network, x = (
        perturbed(GMLN, 3, 2, depths=(1, 1, 1, 1)),
        torch.randn(3, 3, 10, 16, 16, dtype=torch.float64),
    )
    x[0, 1], x[1, :2], x[1, 2, 1:], x[2] = 0, 0, 0, 0  # the last patch lies outside the scan
    x[1, 2] = -x[1, 2].abs()
    sources = torch.tensor([[1, 0, 1], [0, 0, 1], [1, 1, 1]]).T[..., None] if expected else 1
    if expected:
        network.expect_absent_channels()
    assert_equal_to_literal(network, {"sources": sources, "depths": (1, 1, 1, 1)}, x, "cpu")


@pytest.mark.parametrize("form", ["cpu", "gpu"])
@pytest.mark.parametrize("architecture", [GMLN, HMNet])
def test_inference_with_cached_kernels(architecture, form):
    network = perturbed(architecture, 4, 3).eval()
    with torch.inference_mode(), ops.forced_form(form):
        for size in [(20, 12, 40), (9, 34, 16)]:
            x = torch.randn(1, 4, *size, dtype=torch.float64)
            torch.testing.assert_close(network(x), LITERAL[architecture](network, x), rtol=0, atol=1e-9)


@pytest.mark.parametrize("architecture", [GMLN, HMNet])
def test_inference_in_single_precision_which_calls_onednn_directly(architecture):
    network, x = perturbed(architecture, 4, 3).eval(), torch.randn(2, 4, 40, 48, 34, dtype=torch.float64)
    with torch.inference_mode():
        expected = [logits.float() for logits in LITERAL[architecture](network, x)]
    network.float()
    with torch.inference_mode():
        torch.testing.assert_close(network(x.float()), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "settings", "millions", "tolerance"),
    [
        (GMLN, {}, 4.58, 0.02),
        (HMNet, {}, 0.80, 0.05),
        (HMNet, {"block": "bottleneck", "fusion": "plain"}, 6.87, 0.02),
        (HMNet, {"block": "bottleneck", "fusion": "plain", "blocks_per_stage": 4}, 8.17, 0.02),
    ],
)
def test_parameters_are_the_papers(architecture, settings, millions, tolerance):
    network = architecture(input_channels=4, num_classes=3, **settings)
    assert sum(p.numel() for p in network.parameters()) / 1e6 == pytest.approx(millions, rel=tolerance)


@pytest.mark.parametrize(("upsample_first", "documented"), [(False, 131.6), (True, 137.3)])
def test_hmnet_multiply_accumulates_are_the_papers(upsample_first, documented):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        literal.hmnet(HMNet(4, 3), torch.empty(1, 4, 128, 128, 128), upsample_first=upsample_first)
    assert counter.get_total_flops() / 2e9 == pytest.approx(documented, abs=0.1)
    assert upsample_first or documented == pytest.approx(129.4, rel=0.05)
