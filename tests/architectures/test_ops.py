"""Ops against their torch definitions, in every form. Without a GPU, Triton interprets."""

from importlib.util import find_spec
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.gmln.graph_interaction import ModalityStem
from nnunet_gmln.architectures.layers import (
    BatchRenorm,
    Conv,
    DepthwiseConv,
    GroupNorm,
    NarrowConv,
    Pointwise,
)
from nnunet_gmln.architectures.ops.casting import jointly_cast
from nnunet_gmln.architectures.ops.memory import new_like

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRITON = pytest.param("triton", marks=pytest.mark.skipif(not find_spec("triton"), reason="needs Triton"))
every_form = pytest.mark.parametrize("form", ["cpu", "gpu", TRITON])


def random(*shapes):
    generator = torch.Generator().manual_seed(sum(map(sum, shapes)))
    return [torch.randn(shape, generator=generator).to(DEVICE).requires_grad_() for shape in shapes]


def assert_same(form, op, definition, inputs):
    """`definition` works on channels-first volumes."""
    with ops.forced_form(form):
        actual = op(*inputs)
        (direction,) = random(actual.shape)
        gradients = torch.autograd.grad(actual, inputs, direction)
    expected = ops.channels_last(definition(ops.channels_first(inputs[0]), *inputs[1:]))
    tolerance = 1e-5 if DEVICE == "cpu" else 5e-3  # GPUs multiply in TF32
    for a, e in zip(
        [actual, *gradients], [expected, *torch.autograd.grad(expected, inputs, direction)], strict=True
    ):
        assert (a - e).norm() <= tolerance * e.norm()


@every_form
@pytest.mark.parametrize(("stride", "channels"), [(1, 16), (2, 20)])
@pytest.mark.parametrize("depth", [1, 3, 4])
def test_depthwise_conv(form, stride, channels, depth):
    assert_same(
        form,
        lambda x, w, b: ops.depthwise_conv(x, w, b, stride=stride),
        lambda x, w, b: F.conv3d(x, w, b, stride, 1, groups=channels),
        random((2, depth, 6, 5, channels), (channels, 1, 3, 3, 3), (channels,)),
    )


@every_form
@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "stride"), [(20, 3, 3, 1), (2, 20, 3, 1), (4, 4, 5, 1), (3, 8, 7, 4)]
)
def test_narrow_conv(form, inputs, outputs, size, stride, monkeypatch):
    if form == "triton":  # so that this small volume is cut along every axis
        for name, value in {
            "_LINE_VOXELS": 16,
            "_PLANE_VOXELS": 32,
            "_SLICES_OF_A_PROGRAM": 3,
            "_PARTS": 5,
        }.items():
            monkeypatch.setattr(f"nnunet_gmln.architectures.ops.kernels.narrow.{name}", value)
    assert_same(
        form,
        lambda x, w, b: ops.narrow_conv(x, w, b, stride=stride),
        lambda x, w, b: F.conv3d(x, w, b, stride, size // 2),
        random((2, 4, 4, 20, inputs), (outputs, inputs, size, size, size), (outputs,)),
    )


@every_form
@pytest.mark.parametrize(("size", "channels", "relu"), [((5, 6, 7), 48, True), ((21, 20, 20), 16, False)])
def test_group_norm(form, size, channels, relu):
    assert_same(
        form,
        lambda x, w, b: ops.group_norm_(x, w, b, 8, 1e-5, relu=relu),
        lambda x, w, b: (F.relu if relu else torch.clone)(F.group_norm(x.contiguous(), 8, w, b)),
        random((2, *size, channels), (channels,), (channels,)),
    )


@every_form
def test_batch_norm(form):
    ours, torchs = nn.BatchNorm3d(5).to(DEVICE), nn.BatchNorm3d(5).to(DEVICE)
    assert_same(
        form,
        lambda x: ops.batch_norm(x, ours, relu=True),
        lambda x: torchs(x).relu(),
        random((2, 5, 6, 7, 5)),
    )
    torch.testing.assert_close(ours.state_dict(), torchs.state_dict())


@every_form
@pytest.mark.parametrize(("steps", "momentum"), [(0, 1), (3, 0.5), (500, 0.1)])
def test_batch_renorm(form, steps, momentum):
    norm = BatchRenorm(5, relu=True).to(DEVICE)
    x, norm.weight.data, norm.bias.data = random((2, 5, 6, 7, 5), (5,), (5,))
    norm.steps += steps
    running_mean = momentum * (2 * x + 1).detach().mean((0, 1, 2, 3))
    running_square = 1 - momentum + momentum * (2 * x + 1).detach().square().mean((0, 1, 2, 3))
    running_deviation = (running_square - running_mean**2 + 1e-5).sqrt()

    def definition(x, weight, bias):  # Ioffe's algorithm 1, without clipping
        x = ops.channels_last(2 * x + 1)
        mean, deviation = x.mean((0, 1, 2, 3)), (x.var((0, 1, 2, 3), correction=0) + 1e-5).sqrt()
        r, d = (deviation / running_deviation).detach(), ((mean - running_mean) / running_deviation).detach()
        return ops.channels_first((((x - mean) / deviation * r + d) * weight + bias).relu())

    inputs = [x, norm.weight, norm.bias]
    assert_same(form, lambda x, *_: norm(2 * x + 1), definition, inputs)
    for with_gradient in (True, False):  # a patch by itself then gives what it gave in the batch
        with ops.forced_form(form), torch.set_grad_enabled(with_gradient):
            alone = norm.eval()(2 * x[:1] + 1)
        expected = ops.channels_last(definition(ops.channels_first(x), *inputs[1:]))
        torch.testing.assert_close(alone, expected[:1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(1, 1, 2), (18, 17, 16)])
@pytest.mark.parametrize("with_gradient", [False, True])
def test_norm_between_gates(size, with_gradient):
    x, first, weight, bias, matrix = random((2, *size, 16), (2, 16), (16,), (16,), (16, 16))
    norm = GroupNorm(16).to(DEVICE)
    norm.load_state_dict({"weight": weight, "bias": bias})

    def second(averages):
        return (averages @ matrix).sigmoid()

    expected = F.group_norm(ops.channels_first(x + 1) * first[..., None, None, None], 8, weight, bias)
    expected = expected * second(expected.mean((2, 3, 4)))[..., None, None, None]
    with torch.set_grad_enabled(with_gradient):
        actual = ops.norm_between_gates_(x + 1, first, norm, second)
    torch.testing.assert_close(ops.channels_first(actual), expected, atol=1e-4, rtol=1e-4)


def test_group_norm_stays_precise_on_a_large_flat_background():
    torch.manual_seed(0)
    x = 0.6 + 0.1 * torch.rand(8).expand(1, 128, 128, 64, 8).clone()
    x[:, :40] += 0.3 * torch.randn_like(x[:, :40])
    expected = F.group_norm(ops.channels_first(x).double(), 2)
    assert (
        ops.channels_first(ops.group_norm_(x, torch.ones(8), torch.zeros(8), 2, 1e-5, relu=False)) - expected
    ).abs().max() < 1e-3


@every_form
@pytest.mark.parametrize("lanes", [1, 3, 5])
def test_lanes(form, lanes, monkeypatch):
    if form == "triton":
        monkeypatch.setattr("nnunet_gmln.architectures.ops.kernels.lanes._PARTS", 1)

    def ours(x, kernels, offsets, weights, biases, matrix, of_averages):
        pairs = [
            ops.Lanes.of_channels(x).conv_relu(kernel, offset).with_norm_relu(weight, bias, 1e-5)
            for kernel, offset, weight, bias in zip(kernels, offsets, weights, biases, strict=True)
        ]
        volumes = [volume for alike in zip(*pairs, strict=True) for volume in alike]
        averages = torch.cat([volume.average() for volume in volumes], -1)
        return ops.unpack(ops.mix_lanes(volumes, matrix, averages.flatten(1) @ of_averages))

    def definition(x, kernels, offsets, weights, biases, matrix, of_averages):
        plain = [
            F.conv3d(x, *layer, padding=1, groups=lanes).relu()
            for layer in zip(kernels, offsets, strict=True)
        ]
        normalised = [
            F.group_norm(y.contiguous(), lanes, weight, bias).relu()
            for y, weight, bias in zip(plain, weights, biases, strict=True)
        ]
        volumes = torch.cat([volume.unflatten(1, (lanes, 4)) for volume in (*plain, *normalised)], 2)
        offset = volumes.mean((3, 4, 5)).flatten(1) @ of_averages
        return torch.einsum("blcdhw,bolc->bodhw", volumes, matrix) + offset[..., None, None, None]

    by_channel = [(4, 4 * lanes, 1, 3, 3, 3), *[(4, 4 * lanes)] * 3]
    assert_same(
        form, ours, definition, random((2, 4, 6, 8, lanes), *by_channel, (2, 16, lanes, 32), (32 * lanes, 16))
    )


@pytest.mark.parametrize("form", [TRITON])
def test_the_compiler_traces_through_the_kernels(form):
    torch.manual_seed(0)
    stem = ModalityStem(1, modality_encoders=True, graph_interaction=False)
    layers = nn.Sequential(NarrowConv(4, 8, 3), DepthwiseConv(8, stride=2), NarrowConv(8, 1, 3), stem).to(
        DEVICE
    )
    compiled = torch.compile(layers, backend="aot_eager", fullgraph=True, dynamic=False)

    def definition(x, *_):
        with ops.forced_form("cpu"):
            return ops.channels_first(layers(ops.channels_last(x)))

    assert_same(
        form, lambda x, *_: ops.unpack(compiled(x)), definition, [*random((1, 4, 4, 4, 4)), layers[0].weight]
    )


@every_form
@pytest.mark.parametrize(("activation", "definition"), [("relu", F.relu), ("leaky_relu", F.leaky_relu)])
def test_conv_with_an_activation(form, activation, definition):
    assert_same(
        form,
        lambda x, w, b: ops.conv(x, w, b, activation=activation),
        lambda x, w, b: definition(F.conv3d(x, w, b, padding=1)),
        random((2, 5, 6, 7, 3), (40, 3, 3, 3, 3), (40,)),
    )


@pytest.mark.parametrize("form", ["cpu", "gpu"])
@pytest.mark.parametrize("factor", [2, 8])
def test_upsample_then_conv(form, factor):
    assert_same(
        form,
        lambda x, w: ops.upsample_then_conv(x, w, factor),
        lambda x, w: F.conv3d(F.interpolate(x, scale_factor=factor, mode="trilinear"), w, padding=1),
        random((2, 1, 3, 2, 5), (4, 5, 3, 3, 3)),
    )


@pytest.mark.parametrize("form", ["cpu", "gpu"])
@pytest.mark.parametrize("size", [3, 5])
def test_transposed_conv(form, size):
    assert_same(
        form,
        lambda x, w, b: ops.unpack(ops.transposed_conv(x, w, b, activation="relu")),
        lambda x, w, b: F.conv_transpose3d(x, w.transpose(0, 1), b, 2, size // 2, 1).relu(),
        random((2, 3, 6, 5, 4), (7, 4, size, size, size), (7,)),
    )


@pytest.mark.parametrize("form", ["cpu", "gpu"])
@pytest.mark.parametrize("factor", [2, 4])
def test_add_upsampled(form, factor):
    assert_same(
        form,
        lambda x, total: ops.add_upsampled_(total, x, factor),
        lambda x, total: ops.channels_first(total) + F.interpolate(x, None, factor, "trilinear"),
        random((2, 3, 1, 4, 5), (2, 3 * factor, factor, 4 * factor, 5)),
    )


@pytest.mark.parametrize("thickness", [1, 2, 6])
def test_a_head_is_the_same_slab_by_slab(monkeypatch, thickness):
    x, weight, bias = random((2, 6, 4, 8, 20), (3, 20, 3, 3, 3), (3,))
    monkeypatch.setattr(ops.memory, "_CACHE_BYTES", -(-thickness * x[:, 0].nbytes // torch.get_num_threads()))
    with torch.no_grad():
        actual = ops.narrow_conv(x.cpu(), weight.cpu(), bias.cpu())
        expected = F.conv3d(ops.channels_first(x.cpu()), weight.cpu(), bias.cpu(), padding=1)
    torch.testing.assert_close(ops.channels_first(actual), expected, atol=1e-4, rtol=0)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("cache_bytes", [1, 2**30])
@pytest.mark.parametrize(
    ("depth", "padding", "is_shortened"), [(4, 1, True), (12, 1, True), (10, 0, True), (6, 1, False)]
)
def test_a_wide_convolution_matches_double_precision(monkeypatch, cache_bytes, depth, padding, is_shortened):
    x, weight, bias = (t.cpu() for t in random((2, depth, 33, 32, 24), (40, 24, 3, 3, 3), (40,)))
    monkeypatch.setattr(ops.memory, "_CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(ops.convolution, "winograd_conv", spy := Mock(wraps=ops.convolution.winograd_conv))
    with torch.no_grad():
        actual = ops.conv(x, weight, bias, padding=padding, activation="relu")
        expected = F.conv3d(ops.channels_first(x).double(), weight.double(), bias.double(), 1, padding).relu()
    assert spy.called == is_shortened
    assert (ops.channels_first(actual) - expected).abs().max() < 1e-5 * expected.max()


@pytest.mark.parametrize("with_gradient", [False, True])
def test_rectified_sum_spares_the_kept_term(monkeypatch, with_gradient):
    monkeypatch.setattr(ops.memory, "_CACHE_BYTES", 1)
    kept, *others = (x.detach() for x in random(*[(2, 3, 4, 5, 6)] * 5))
    before, expected = kept.clone(), sum(others, kept).relu()
    with torch.set_grad_enabled(with_gradient):
        actual = ops.rectified_sum_(kept, others[:2], [x.chunk(2, -1) for x in others[2:]])
    torch.testing.assert_close([actual, kept], [expected, before])


@pytest.mark.parametrize("form", ["cpu", "gpu"])
@pytest.mark.parametrize("with_gradient", [False, True])
def test_upsample_nearest(form, with_gradient):
    (x,) = random((2, 3, 1, 2, 5))
    with ops.forced_form(form), torch.set_grad_enabled(with_gradient):
        actual = ops.upsample_nearest(x, 4)
    assert torch.equal(actual, x.repeat_interleave(4, 1).repeat_interleave(4, 2).repeat_interleave(4, 3))


@pytest.mark.parametrize("kind", [GroupNorm, BatchRenorm])
def test_volumes_without_their_repeats_add_up_as_whole_ones(kind):
    torch.manual_seed(0)
    conv, norm, terms, expected = DepthwiseConv(16).double(), kind(16).double().eval(), [], 0
    with torch.no_grad():
        norm.weight.normal_(), norm.bias.normal_()
        for factor in (1, 2, 4, 8):
            x = torch.randn(2, 8 // factor, 24 // factor, 16 // factor, 16).double()
            terms.append([ops.Repeated(x, (factor,)), ops.layers_after_upsampling(x, factor, conv, norm)])
            whole = ops.channels_last(F.interpolate(ops.channels_first(x), scale_factor=factor))
            expected += torch.cat([whole, norm(conv(whole))], -1)
        kept = torch.randn_like(expected)
        torch.testing.assert_close(
            ops.rectified_sum_(kept, [], terms), (kept + expected).relu(), atol=1e-9, rtol=0
        )
    assert terms[-1][1].values.shape == (2, 3, 9, 6, 16)


def test_upsampling_in_bf16_rounds_without_a_bias():
    torch.manual_seed(0)
    x = (torch.rand(1, 8, 8, 8, 32) + 0.5).bfloat16()
    assert (ops.upsample(x, 2) / ops.upsample(x.float(), 2) - 1).mean().abs() < 2e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_interleave_keeps_every_bit(dtype):
    with torch.no_grad():
        first, second = random((2, 3, 4, 5, 6))[0].to(dtype).chunk(2, -1)
        assert torch.equal(ops.interleave(first, second), torch.stack([first, second], -1).flatten(-2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_results_are_aligned_and_their_own(dtype):
    results = [new_like(torch.empty(2**21 + extra, 1, dtype=dtype)).fill_(extra) for extra in range(0, 80, 8)]
    for extra, result in zip(range(0, 80, 8), results, strict=True):
        assert (result.shape, result.dtype, result.data_ptr() % 64) == ((2**21 + extra, 1), dtype, 0)
        assert (result == extra).all()


@pytest.mark.parametrize("form", ["cpu", "gpu"])
def test_attention(form):
    def definition(query, key, value):
        query, key, value = (
            t.flatten(1, 3).unflatten(-1, (2, 8)) for t in (ops.channels_last(query), key, value)
        )
        weights = (torch.einsum("bqhc,bkhc->bhqk", query, key) / 8**0.5).softmax(-1)
        return torch.einsum("bhqk,bkhc->bhcq", weights, value).reshape(2, 16, 12, 16, 16)

    inputs = random((2, 12, 16, 16, 16), (2, 3, 2, 2, 16), (2, 3, 2, 2, 16))
    assert_same(form, lambda *tensors: ops.attention(*tensors, heads=2), definition, inputs)


def test_attention_excludes_cudnn(monkeypatch):
    allowed = []
    definition = F.scaled_dot_product_attention

    def spy(*tensors):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return definition(*tensors)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    ops.attention(*random((1, 4, 8), (1, 2, 8), (1, 2, 8)), heads=2)
    assert allowed == [False]


def test_a_joint_cast_gives_the_results_and_gradients_of_single_ones():
    torch.manual_seed(0)
    layers, x = nn.Sequential(Pointwise(8, 32), Conv(32, 8, 3), Pointwise(8, 4)), torch.randn(1, 4, 4, 4, 8)
    cast = jointly_cast(layers, torch.bfloat16)
    assert len(cast) == 5 and len({part.untyped_storage().data_ptr() for part in cast.values()}) == 1
    single, joint = (
        (y, torch.autograd.grad(y.square().sum(), list(layers.parameters())))
        for y in (layers(x.bfloat16()), torch.func.functional_call(layers, cast, x.bfloat16()))
    )
    torch.testing.assert_close(joint, single, rtol=0, atol=0)
