"""Each transform against batchgeneratorsv2 at fixed parameters, and the draws against nnU-Net's."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.nnunet_masking import MaskImageTransform
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy.stats import ks_2samp

from nnunet_gmln.trainers.data import intensity
from nnunet_gmln.trainers.data.augmentation import Augmentation, Drawn
from nnunet_gmln.trainers.data.sampling import PatchSampler
from nnunet_gmln.trainers.data.spatial import Cut
from nnunet_gmln.trainers.data.targets import Targets

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROTATION = (-np.pi / 6, np.pi / 6)


def random_case(seed, shape, labels=4):
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randint(-1, labels, (1, 1, 5, 5, 5), generator=generator).float()
    return torch.randn(2, *shape, generator=generator), torch.nn.functional.interpolate(coarse, shape)[
        0, 0
    ].to(torch.int8)


@pytest.mark.parametrize(
    ("ours", "parameters", "stock"),
    [
        (intensity.blur, {"sigmas": [0.5] * 3}, GaussianBlurTransform(0.5)),
        (
            intensity.blur,
            {"sigmas": [0.6, 0.9, 1]},
            GaussianBlurTransform(lambda _, dim: [0.6, 0.9, 1][dim - 1]),
        ),
        (intensity.brighten, {"factor": 0.8}, MultiplicativeBrightnessTransform(0.8, False)),
        (intensity.stretch_contrast, {"factor": 1.2}, ContrastTransform(1.2, True, False)),
        (
            intensity.lower_resolution,
            {"scales": [0.6] * 3},
            SimulateLowResolutionTransform(0.6, False, True, None),
        ),
        (
            intensity.lower_resolution,
            {"scales": [1, 0.7, 0.7]},
            SimulateLowResolutionTransform(0.7, False, True, (0,)),
        ),
        (intensity.apply_gamma, {"gamma": 0.7, "inverted": False}, GammaTransform(0.7, 0, False, 1, 1)),
        (intensity.apply_gamma, {"gamma": 1.4, "inverted": True}, GammaTransform(1.4, 1, False, 1, 1)),
    ],
)
def test_intensity_transforms(ours, parameters, stock):
    image = random_case(0, (9, 12, 14))[0][:1]
    actual = image.to(DEVICE, copy=True)
    ours(actual[0], **parameters)
    torch.testing.assert_close(actual.cpu(), stock(image=image)["image"], atol=1e-5, rtol=1e-5)


def test_noise_has_stocks_deviation():
    actual = torch.zeros(40, 40, 40, device=DEVICE)
    intensity.add_noise(actual, deviation=0.07, seed=1)
    expected = GaussianNoiseTransform(0.07, 1, True)(image=torch.zeros(1, 40, 40, 40))["image"]
    assert actual.std().item() == pytest.approx(expected.std().item(), rel=0.02)


@pytest.mark.parametrize("seed", range(12))
def test_cutting_is_stocks_crop_and_spatial_transform(seed):
    random, in_plane, transformed = np.random.default_rng(seed), seed % 3 == 1, seed % 3 != 2
    shape, patch = tuple(random.integers(8, 30, 3).tolist()), (10, 13, 12)
    window = (10, 19, 20) if in_plane else (17, 20, 19)
    image, labels = random_case(seed, shape, labels=11)
    start = PatchSampler(cases=[], patch=patch, window=window, batch_size=1, foreground_share=0).draw_window(
        random, 0, shape, {}
    )
    bounds = [[first, first + side] for first, side in zip(start.tolist(), window, strict=True)]
    sample = {
        "image": crop_and_pad_nd(image, bounds, 0),
        "segmentation": crop_and_pad_nd(labels[None].short(), bounds, -1),
    }
    stock = SpatialTransform(
        patch[in_plane:],
        0,
        False,
        p_rotation=transformed,
        rotation=ROTATION,
        p_scaling=transformed,
        scaling=(0.7, 1.4),
        p_synchronize_scaling_across_axes=1,
        border_mode_seg="constant",
        padding_value_seg=-1,
    )
    np.random.seed(seed)
    sample = Convert3DTo2DTransform()(**sample) if in_plane else sample
    parameters = stock.get_parameters(**sample)
    expected = stock.apply(sample, **parameters)
    expected = Convert2DTo3DTransform()(**expected) if in_plane else expected

    matrix = np.eye(3)
    if transformed:
        matrix[in_plane:, in_plane:] = parameters["affine"]
    cut = Cut(shape, start, window, patch, matrix if transformed else None)
    actual = cut.apply(image[:, *cut.box].to(DEVICE), labels[cut.box].to(DEVICE), list(range(11)))
    torch.testing.assert_close(actual[0].cpu(), expected["image"], atol=1e-4, rtol=0)
    assert (
        actual[1].cpu() != expected["segmentation"][0]
    ).sum() <= 2  # stock compares shares in half precision
    assert transformed or all(
        axis.stop - axis.start <= side for axis, side in zip(cut.box, patch, strict=True)
    )


@pytest.mark.parametrize("labels", [{"a": 1, "b": 2, "c": 3}, {"ab": [1, 2], "b": 2, "ignore": 3}])
def test_mirroring_masking_and_targets(labels):
    manager, scales = (
        LabelManager({"background": 0, **labels}, [1, 2]),
        [[1, 1, 1], [1, 0.5, 0.5], [0.25] * 3],
    )
    image, label_map = random_case(1, (10, 14, 16))
    sample = MirrorTransform((0, 2)).apply(
        {"image": image.clone(), "segmentation": label_map[None].short()}, axes=[0, 2]
    )
    regions = manager.foreground_regions if manager.has_regions else None
    finish = nnUNetTrainer.get_validation_transforms(
        scales, regions=regions, ignore_label=manager.ignore_label
    )
    expected = finish(**MaskImageTransform([1])(**sample))
    actual_image, actual_labels = Drawn(mirrored_axes=(0, 2), masked_channels=(1,)).apply(image, label_map)
    assert torch.equal(actual_image, expected["image"])
    targets = Targets.of(manager, scales)(actual_labels[None, None])
    torch.testing.assert_close([target[0] for target in targets], expected["segmentation"])


def assert_same_distribution(ours, stock, draws):
    assert len(ours) / draws == pytest.approx(len(stock) / draws, abs=4 * (2 * 4 * len(stock)) ** 0.5 / draws)
    assert ks_2samp(np.round(ours, 5), np.round(stock, 5)).pvalue > 1e-4


@pytest.mark.parametrize("in_plane", [False, True])
def test_draws_have_stocks_distribution(in_plane):
    draws, ours, stock = 2500, defaultdict(list), defaultdict(list)
    random, augmentation = (
        np.random.default_rng(0),
        Augmentation(mirror_axes=(0, 1, 2), rotation=ROTATION, in_plane=in_plane),
    )
    for _ in range(draws):
        drawn = augmentation.draw(random, 1)
        ours["mirror"] += drawn.mirrored_axes
        if drawn.matrix is not None:
            assert not in_plane or drawn.matrix[0].tolist() == pytest.approx([1, 0, 0])
            for index, entry in np.ndenumerate(drawn.matrix[in_plane:, in_plane:]):
                ours[index].append(entry)
        for _, change in drawn.changes:
            value = next(iter(change.keywords.values()))
            ours[change.func, change.keywords.get("inverted", False)].append(np.ravel(value)[0])

    np.random.seed(0), torch.manual_seed(0)
    transforms = nnUNetTrainer.get_training_transforms(
        (2, 2, 2), ROTATION, None, (0, 1, 2), in_plane
    ).transforms
    (spatial,) = (t for t in transforms if isinstance(t, SpatialTransform))
    (mirror,) = (t for t in transforms if isinstance(t, MirrorTransform))
    in_order = [
        (intensity.add_noise, False, "sigmas"),
        (intensity.blur, False, "sigmas"),
        (intensity.brighten, False, "multipliers"),
        (intensity.stretch_contrast, False, "multipliers"),
        (intensity.lower_resolution, False, "scales"),
        (intensity.apply_gamma, True, "gamma"),
        (intensity.apply_gamma, False, "gamma"),
    ]
    optional = [t for t in transforms if hasattr(t, "apply_probability")]
    image = torch.zeros(1, 2, 2, 2)
    for _ in range(draws):
        stock["mirror"] += mirror.get_parameters()["axes"]
        if (matrix := spatial.get_parameters(image=image[0] if in_plane else image)["affine"]) is not None:
            for index, entry in np.ndenumerate(matrix):
                stock[index].append(entry)
        for (function, inverted, key), step in zip(in_order, optional, strict=True):
            if np.random.random() < step.apply_probability:
                stock[function, inverted] += np.ravel(step.transform.get_parameters(image=image)[key])[
                    :1
                ].tolist()
    assert ours.keys() == stock.keys()
    for key in stock:
        assert_same_distribution(ours[key], stock[key], draws)


@pytest.mark.parametrize("ignore", [False, True])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_windows_have_stocks_distribution(position, ignore):
    manager = LabelManager({"background": 0, "a": 1, "b": 2, **({"ignore": 3} if ignore else {})}, None)
    shape, patch, window, annotated = (7, 14, 21), (10, 10, 10), (15, 16, 15), (-1, 0, 1, 2)
    locations = {1: np.array([[0, 1, 1, 20]]), 2: np.array([[0, 6, 13, 0], [0, 3, 7, 9]])}
    locations |= {annotated: np.array([[0, 0, 0, 0], [0, 5, 9, 12]])} if ignore else {}
    stock = nnUNetDataLoader(SimpleNamespace(identifiers=["a"]), 3, window, patch, manager, 0.33)
    sampler = PatchSampler(
        cases=["a"],
        patch=patch,
        window=window,
        batch_size=3,
        foreground_share=0.33,
        annotated_key=annotated if ignore else None,
    )
    np.random.seed(0)
    random, voxels = np.random.default_rng(0), {key: value[:, 1:] for key, value in locations.items()}
    expected = np.array(
        [stock.get_bbox(shape, stock.get_do_oversample(position), locations)[0] for _ in range(1500)]
    )
    actual = np.array([sampler.draw_window(random, position, shape, voxels) for _ in range(1500)])
    for ours, theirs in zip(actual.T, expected.T, strict=True):
        assert set(ours) == set(theirs)
        assert ks_2samp(ours, theirs).pvalue > 1e-4
