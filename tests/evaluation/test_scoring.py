"""Scores of generated label maps, against the protocols written out plainly with other libraries."""

import math

import numpy as np
import pytest
import surface_distance
from scipy import ndimage

from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation import matching
from nnunet_gmln.evaluation.lesions import Lesions
from nnunet_gmln.evaluation.scoring import evaluate_arrays
from nnunet_gmln.evaluation.surfaces import hd95, surface_dice

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")


def blobs(seed, share, smoothness=2.0, shape=(44, 40, 36)):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), smoothness, mode="wrap")
    return field > np.quantile(field, 1 - share)


def plain_hd95(first, second, spacing):
    distances = surface_distance.compute_surface_distances(first, second, spacing)
    return surface_distance.compute_robust_hausdorff(distances, 95)


def plain_dilate(mask, times):
    return ndimage.binary_dilation(mask, ndimage.generate_binary_structure(3, 2), times)


def plain_components(mask):
    return ndimage.label(mask, np.ones((3, 3, 3)))[0]


def boxes(*corners, size=4, value=3):
    labels = np.zeros((60, 30, 30), np.uint8)
    for corner in corners:
        labels[tuple(slice(start, start + size) for start in corner)] = value
    return labels


@pytest.mark.parametrize("seed", range(12))
def test_surface_metrics(seed):
    spacing = [(1.0, 1.0, 1.0), (0.5, 0.9, 2.5), (1.0, 0.25, 0.5) if seed < 6 else (0.1, 0.2, 0.25)][seed % 3]
    first = blobs(seed, [0.003, 0.05, 0.2, 0.4][seed % 4], 3)
    second = np.roll(first, seed % 5, 0) | blobs(100 + seed, 0.03)
    assert hd95(first, second, spacing) == pytest.approx(plain_hd95(first, second, spacing), abs=1e-9)

    one, other = (mask & ~ndimage.binary_erosion(mask) for mask in (first, second))
    both = [ndimage.distance_transform_edt(~b, sampling=spacing)[a] for a, b in ((one, other), (other, one))]
    expected = [sum(np.mean(each <= tolerance) for each in both) / 2 for tolerance in (0.5, 1)]
    assert list(surface_dice(first, second, spacing).values()) == pytest.approx(expected)


@pytest.mark.parametrize("dilation", [1, 3, 5])
def test_lesions_are_numbered_in_array_order(dilation):
    mask = blobs(dilation, 0.0003 if dilation > 1 else 0.01, 1)
    expected = plain_components(plain_dilate(mask, dilation))
    np.testing.assert_array_equal(Lesions.group(np.asfortranarray(mask), dilation).reach, expected)


@pytest.mark.parametrize(
    ("seed", "challenge", "dilation", "threshold"), [(0, "gli", 3, 50), (1, "men", 1, 50), (2, "met", 1, 2)]
)
def test_lesion_wise_scores_of_2023(seed, challenge, dilation, threshold):
    spacing = (1.0, 0.8, 1.5)
    reference = blobs(seed, 0.015)
    prediction = np.roll(reference, 1, 1) & blobs(10 + seed, 0.6, 5) | blobs(20 + seed, 0.004)
    lesions, parts = (
        plain_components(plain_dilate(reference, dilation)) * reference,
        plain_components(prediction),
    )
    scores, matched = [], set()
    for lesion in (lesions == number for number in range(1, lesions.max() + 1)):
        matches = set(parts[plain_dilate(lesion, dilation)]) - {0}
        matched |= matches
        union = np.isin(parts, list(matches))
        if lesion.sum() * math.prod(spacing) > threshold:
            dice = 2 * (lesion & union).sum() / (lesion.sum() + union.sum())
            scores.append((dice, plain_hd95(lesion, union, spacing) if matches else 374))
    false_positives = parts.max() - len(matched)

    found = evaluate_arrays(reference * 3, prediction * 3, spacing, edition=f"2023-{challenge}")["ET"]

    expected = np.mean(scores + [(0, 374)] * false_positives, axis=0)
    assert (found["lesion_dice"], found["lesion_hd95"]) == pytest.approx(tuple(expected))
    assert (found["tp"] + found["fn"], found["fp"]) == (len(scores), false_positives)
    assert found["sensitivity"] == pytest.approx(prediction[reference].mean())
    assert found["specificity"] == pytest.approx(1 - prediction[~reference].mean())


def test_2024_erases_small_predictions_and_gives_the_true_hd95():
    reference = boxes((2, 2, 2), (30, 10, 10), size=9)
    kept = boxes((3, 2, 2), (33, 12, 10), size=8)
    found = evaluate_arrays(reference, kept + boxes((55, 25, 25), size=2), edition="2024-gli")["ET"]
    assert found["hd95"] == pytest.approx(plain_hd95(reference > 0, kept > 0, (1, 1, 1)))
    assert (found["tp"], found["fp"], found["prediction_ml"]) == (2, 0, 1.024)


def test_men_rt_erases_by_volume_and_forgives_false_positives():
    reference = boxes((2, 2, 2), (20, 2, 2), value=1) + boxes((2, 20, 20), size=2, value=1)
    prediction = boxes((3, 2, 2), value=1) + boxes((40, 20, 20), size=3, value=1)
    prediction += boxes((50, 2, 2), size=2, value=1)
    (region, found), *others = evaluate_arrays(
        reference, prediction, (2, 1, 1), edition="2024-men-rt"
    ).items()
    # Of the invented lesions, 27 voxels are 54 mm3 and stay. The reference's 16 mm3 are not scored.
    assert (region, others, found["tp"], found["fn"], found["fp"]) == ("GTV", [], 1, 1, 1)
    assert found["lesion_dice"] == 0.75 / 2 and found["dice"] == 2 * 48 / (136 + 64 + 27)
    assert found["lesion_hd95"] == pytest.approx((2 + math.hypot(60, 30, 30)) / 2)


def test_2026_matches_noise_alike_without_the_lesions_that_overlap_nothing(monkeypatch):
    masks = [3 * blobs(seed, 0.04, 1) for seed in (0, 1)]
    whole = evaluate_arrays(*masks, edition="2025-met", protocol="brats2026")["ET"]
    monkeypatch.setattr(matching, "_MOST_PAIRS", 0)
    found = evaluate_arrays(*masks, edition="2025-met", protocol="brats2026")["ET"]
    assert found["tp"] == whole["tp"] > 20 and found["lesion_dice"] == pytest.approx(whole["lesion_dice"])


def test_2024_joins_lesions_along_one_cavity():
    labels = boxes((2, 2, 2), (22, 2, 2), (42, 2, 2), (42, 22, 22))
    assert evaluate_arrays(labels, labels, edition="2024-gli")["ET"]["tp"] == 4
    labels[2:26, 6:9, 2:6] = 4
    assert evaluate_arrays(labels, labels, edition="2024-gli")["ET"]["tp"] == 3


@pytest.mark.parametrize(
    ("edition", "penalty"),
    [("msd", 373.12866), ("2023-gli", 374), ("2024-gli", 337), ("2025-met", math.hypot(60, 30, 30))],
)
def test_empty_masks(edition, penalty):
    tumour, nothing = boxes((5, 5, 5)), boxes()
    for reference, prediction, expected in (
        (tumour, nothing, (0, penalty)),
        (nothing, tumour, (0, penalty)),
        (nothing, nothing, (1, 0)),
    ):
        found = evaluate_arrays(reference, prediction, edition=edition)["ET"]
        assert (found["dice"], found["hd95"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "spacing", "cause"),
    [
        (boxes((1, 1, 1)), (1, 1, 1), "label 3"),
        (boxes()[1:], (1, 1, 1), "one shape"),
        (boxes(), (1, 0, 1), "spacing"),
    ],
)
def test_bad_arrays(prediction, spacing, cause):
    with pytest.raises(InputError, match=cause):
        evaluate_arrays(boxes(), prediction, spacing, edition="2021")
