"""What nnU-Net and its predictor expect of any network."""

from copy import deepcopy

import pytest
import torch
from dynamic_network_architectures.architectures import abstract_arch

from nnunet_gmln.architectures import GMLN, HMNet, ops
from nnunet_gmln.errors import InputError

pytestmark = pytest.mark.parametrize("architecture", [GMLN, HMNet])


def test_only_heads_depend_on_the_classes_and_no_key_on_deep_supervision(architecture):
    few = architecture(2, 2, auxiliary_heads=True, deep_supervision=True).state_dict()
    many = architecture(2, 7, auxiliary_heads=True).state_dict()
    assert few.keys() == many.keys()
    differing = [key for key in few if few[key].shape != many[key].shape]
    assert differing and all(key.startswith("decoder.seg_layers.") for key in differing)


def test_conventions_of_dynamic_network_architectures(architecture):
    network = architecture(1, 2)
    abstract_arch.test_submodules_loadable(network)
    before = deepcopy(network.state_dict())
    network.apply(network.initialize)
    assert not torch.equal(before["decoder.seg_layers.0.weight"], network.decoder.seg_layers[0].weight)
    small, large = (network.compute_conv_feature_map_size((side, 64, 64)) for side in (64, 128))
    assert 1.5 * small < large < 2.5 * small


@pytest.mark.parametrize("size", [(1, 1, 1), (5, 33, 18)])
def test_any_size(architecture, size):
    assert architecture(1, 4)(torch.randn(1, 1, *size)).shape == (1, 4, *size)


def test_wrong_channels_are_refused(architecture):
    with pytest.raises(InputError, match="Expected"):
        architecture(4, 3)(torch.randn(1, 3, 16, 16, 16))


def test_inference_follows_every_change_of_the_weights(architecture):
    network, other = architecture(1, 2).eval(), architecture(1, 2).eval()
    x = torch.randn(1, 1, 16, 16, 16)

    def assert_fresh():
        with torch.no_grad():
            expected = network(x)
        with torch.inference_mode():
            network(x).zero_()  # the predictor changes what it is given
            torch.testing.assert_close(network(x), expected)

    assert_fresh()
    network.load_state_dict(other.state_dict())
    assert_fresh()
    network.decoder.seg_layers[0].weight.data.neg_()
    assert_fresh()
    network = deepcopy(network)
    assert_fresh()


def test_kernels_are_merged_once(architecture, monkeypatch):
    network, x = architecture(1, 2).eval(), torch.randn(1, 1, 16, 16, 16)
    with torch.inference_mode():
        network(x)
        remembered = len(network._weight_cache._results)
        monkeypatch.setattr(torch, "einsum", None)
        network(x)
    assert len(network._weight_cache._results) == remembered > 0


def test_nan_reaches_the_predictor_as_infinity(architecture):
    with torch.inference_mode():
        assert architecture(1, 2).eval()(torch.full((1, 1, 16, 16, 16), torch.nan)).isposinf().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision(architecture, dtype):
    torch.manual_seed(0)
    network, x = architecture(1, 2), torch.randn(1, 1, 16, 16, 16)
    expected = network(x)
    with ops.forced_form("gpu"), torch.autocast("cpu", dtype):
        actual = network(x)
    assert actual.dtype == dtype
    assert (actual - expected).norm() < 0.1 * expected.norm()


def test_traces_as_one_graph(architecture):
    network, x = architecture(1, 2).double(), torch.randn(2, 1, 16, 16, 16).double()
    with ops.forced_form("gpu"):
        torch.testing.assert_close(torch.compile(network, backend="eager", fullgraph=True)(x), network(x))
