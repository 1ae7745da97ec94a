"""Accidents that leave a scan's files and grids in order: each is refused with its cause, repaired or flagged."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from nnunet_gmln.brats.editions import EDITIONS
from nnunet_gmln.brats.phantoms import draw_phantom
from nnunet_gmln.scans import appearance, brain
from nnunet_gmln.scans.cases import find_cases
from nnunet_gmln.scans.checking import DoubtfulScan, check_scan, read_scan
from nnunet_gmln.scans.expectations import Expectations
from nnunet_gmln.scans.miniature import Miniature
from nnunet_gmln.scans.names import MODALITIES
from nnunet_gmln.scans.volumes import as_volume
from tests.brats.support import SHARED_DATA, needs_shared_data

T1, T1CE, T2, FLAIR = range(4)
VOXEL_MM = 4
BRAIN_MRI = Expectations()
OTHER_ORGAN = Expectations(("CT", "PET"), brain=False, longest_side_mm=200)


def phantom(seed):
    scans = draw_phantom((40, 48, 40), EDITIONS["2021"], np.random.default_rng(seed))[0]
    return np.pad(scans, [(0, 0)] + [(4, 4)] * 3).astype(np.float32)


def checked(scans, expected=BRAIN_MRI, voxel_mm=(VOXEL_MM,) * 3):
    affine = np.diag([*np.multiply(voxel_mm, (-1, -1, 1)), 1])
    given = {i: (f"file{i}", as_volume((scan, affine))) for i, scan in enumerate(scans) if scan is not None}
    return check_scan("case", given, expected)


def one(channel, change):
    return lambda scans: [change(scan) if index == channel else scan for index, scan in enumerate(scans)]


def each(change):
    return lambda scans: [change(scan) for scan in scans]


def with_voxels(value, count):
    def change(scan):
        scan = scan.copy()
        scan[14, 20 : 20 + count, 24] = value
        return scan

    return change


def as_the_network_sees(scan):
    inside = np.any(scan.channels, axis=0)
    return np.stack([(each - each[inside].mean()) / each[inside].std() * inside for each in scan.channels])


def noise(scan):
    return np.random.default_rng(0).random(scan.shape)


def z_scored(scan):
    return (scan - scan[scan != 0].mean()) / scan[scan != 0].std() * (scan != 0)


def wrapped(dtype):
    limit = np.iinfo(dtype).max
    return lambda scan: (scan * 0.9 * limit / np.percentile(scan[scan > 0], 85)).astype(int).astype(dtype)


def turned(degrees):
    return lambda scan: ndimage.rotate(scan, degrees, reshape=False, order=1, mode="nearest") * (scan != 0)


def with_head(scans):
    depth = ndimage.distance_transform_edt(scans[0] == 0) * VOXEL_MM
    return [
        np.select([depth == 0, depth <= 7, depth <= 14], [scan, 60, 800], 0) + 30 * noise(scan)
        for scan in scans
    ]


REFUSED = {
    "T1 and T1ce swapped": (lambda s: s[[1, 0, 2, 3]], "order that fits is T1ce, T1, T2, FLAIR"),
    "T2 as T1": (lambda s: s[[2, 1, 0, 3]], "order that fits is T2, T1ce, T1, FLAIR"),
    "T2 and FLAIR swapped": (lambda s: s[[0, 1, 3, 2]], "order that fits is T1, T1ce, FLAIR, T2"),
    "alphabetical": (lambda s: s[[3, 0, 1, 2]], "order that fits is FLAIR, T1, T1ce, T2"),
    "T1 twice": (lambda s: s[[0, 0, 2, 3]], "file1: T1ce is the same image as T1"),
    "T2 twice, rescaled": (lambda s: [*s[:3], s[T2] / 3], "file3: FLAIR is the same image as T2"),
    "another person": (one(FLAIR, lambda _: phantom(9)[FLAIR]), "file3: FLAIR .* another person's"),
    "noise": (one(T2, lambda x: (1 + noise(x)) * (x != 0)), "file2: T2 does not show the same anatomy"),
    "shifted": (one(T1CE, lambda x: np.roll(x, 2, 1)), "file1: T1ce is shifted by 8 mm"),
    "flipped": (one(FLAIR, lambda x: x[::-1]), "file3: FLAIR is flipped left to right"),
    "RAS taken for LPS": (one(T1, lambda x: x[::-1, ::-1]), "file0: T1 is flipped front to back and left"),
    "upside down": (one(T2, lambda x: x[..., ::-1]), "file2: T2 is flipped top to bottom"),
    "negated": (one(FLAIR, np.negative), "file3: FLAIR is negated"),
    "int16 overflow": (one(FLAIR, wrapped(np.int16)), "file3: FLAIR has wrapped"),
    "uint8 overflow": (one(T1, wrapped(np.uint8)), "file0: T1 has wrapped"),
    "brain mask": (one(FLAIR, lambda x: x != 0), "file3: FLAIR is a mask"),
    "label": (one(T1CE, lambda x: np.digitize(x, (700, 900))), "file1: T1ce is a mask"),
    "head": (with_head, "not skull-stripped .* --raw"),
}
SAME = {
    "z-scored": each(z_scored),
    "z-scored with its background": each(lambda x: (x - x.mean()) / x.std()),
    "offset": each(lambda x: x - 1000),
    "eight bits": each(lambda x: np.rint(255 * x / x.max())),
    "ringing": each(lambda x: ndimage.shift(x, 0.01, order=3)),
    "halo": each(lambda x: np.where(x == 0, 1e-3 * (noise(x) - 0.5), x)),
    "faint specks": each(lambda x: np.where(x == 0, noise(x) < 0.03, x)),
    "bright specks": each(lambda x: np.where(x == 0, 500 * (noise(x) < 0.01), x)),
    "one hot voxel": one(T1CE, with_voxels(1e6, 1)),
    "saturated voxels": one(T1CE, with_voxels(32767, 10)),
    "the largest float": one(FLAIR, with_voxels(np.finfo(np.float32).max, 1)),
}
FLAGGED = {
    "FLAIR ends early": (one(FLAIR, lambda x: x * (np.arange(48) < 27)), "FLAIR covers only"),
    "a slab": (each(lambda x: x[..., 18:]), "the brain is cut off"),
    "turned": (one(T2, turned(12)), "turned by"),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("accident", REFUSED)
def test_refused_with_the_true_cause_unless_trusted(accident, seed):
    spoil, cause = REFUSED[accident]
    with pytest.raises(DoubtfulScan, match=cause):
        checked(spoil(phantom(seed)))
    assert checked(spoil(phantom(seed)), Expectations(trust=True)).flags[0].startswith("accepted on trust")


@pytest.mark.parametrize("factor", [1e-6, 1e-3, 0.25, 0.5, 2, 1000])
def test_a_brain_of_impossible_size(factor):
    with pytest.raises(DoubtfulScan, match=r"impossible size.*voxel size"):
        checked(phantom(0), voxel_mm=(VOXEL_MM * factor,) * 3)


@pytest.mark.parametrize("accident", SAME)
def test_the_network_sees_what_it_would_of_a_clean_scan(accident):
    clean, repaired = checked(phantom(0)), checked(SAME[accident](phantom(0)))
    difference = np.abs(as_the_network_sees(repaired) - as_the_network_sees(clean))
    assert difference[:, phantom(0)[0].T != 0].mean() < 0.03 and not repaired.flags
    assert np.any(repaired.channels, 0).sum() == pytest.approx(np.any(clean.channels, 0).sum(), 0.01)


@pytest.mark.parametrize(("change", "error"), [(lambda x: x - 1000, 1e-4), (z_scored, 0.2)])
def test_what_a_short_channel_misses_stays_dark(change, error):
    short = FLAGGED["FLAIR ends early"][0](phantom(0))
    found, expected = (as_the_network_sees(checked(scans)) for scans in (each(change)(short), short))
    assert np.abs(found - expected)[FLAIR, phantom(0)[0].T != 0].mean() < error


@pytest.mark.parametrize("accident", FLAGGED)
def test_flagged(accident):
    spoil, cause = FLAGGED[accident]
    assert any(cause in flag for flag in checked(spoil(phantom(0))).flags)


def test_a_small_child_and_thick_slices_are_flagged_not_refused():
    assert "infant" in checked(phantom(0), voxel_mm=(2.8,) * 3).flags[0]
    thick = checked(phantom(0)[..., ::2], Expectations(coarsest_voxel_mm=4), (4, 4, 8))
    assert thick.flags == ("thick slices: 8 mm, where the training scans had 4",)


@pytest.mark.parametrize("seed", range(12))
def test_a_clean_scan_is_left_as_it_is(seed):
    random = np.random.default_rng(seed)
    edition = EDITIONS[("2021", "2024-gli", "2024-ped")[seed % 3]]
    shape = tuple(random.integers(20, 44) + np.array([0, 4, 0]))
    scans = draw_phantom(shape, edition, random)[0]
    scan = checked(scans, voxel_mm=(160 / shape[0],) * 3)
    assert not scan.flags and not scan.repairs
    np.testing.assert_array_equal(scan.channels, scans.transpose(0, 3, 2, 1))


def test_a_models_own_figures_decide():
    swapped = [phantom(seed)[[0, 1, 3, 2]] for seed in range(7)]
    looks = [checked(scans, Expectations(trust=True)).looks for scans in swapped[1:]]
    learned = appearance.Appearance.from_json(appearance.Appearance.learned(looks).to_json())
    assert not checked(swapped[0], Expectations(appearance=learned)).flags
    with pytest.raises(DoubtfulScan, match="swapped"):
        checked(phantom(0), Expectations(appearance=learned))


def test_heads_and_fewer_channels_are_judged_too():
    heads = Expectations(skull_stripped=False)
    assert not checked(with_head(phantom(0)), heads).flags
    with pytest.raises(DoubtfulScan, match="order that fits is T2, T1ce, T1, FLAIR"):
        checked(with_head(phantom(0)[[2, 1, 0, 3]]), heads)
    lenient, scans = Expectations(channels_may_be_missing=True), phantom(0)
    assert checked([*scans[:3], None], lenient).flags == ("FLAIR is missing",)
    with pytest.raises(DoubtfulScan, match="given as FLAIR looks like T2"):
        checked([*scans[:2], None, scans[T2]], lenient)


def test_other_organs_get_the_checks_that_need_no_knowledge():
    scans = phantom(0)
    assert not checked([scans[FLAIR], noise(scans[0])], OTHER_ORGAN).flags
    assert not checked(
        [scans[T1], scans[T1] > 500], replace(OTHER_ORGAN, channels=("CT", "organ mask"))
    ).flags
    for pair, cause in (
        ([scans[T1], scans[T1] * 2], "same image"),
        ([scans[T1], np.roll(scans[T2], 3, 0)], "shifted by 12 mm"),
        ([scans[T1], scans[T2] > 500], "is a mask"),
    ):
        with pytest.raises(DoubtfulScan, match=cause):
            checked(pair, OTHER_ORGAN)
    with pytest.raises(DoubtfulScan, match="impossible size"):
        checked(scans[:2], OTHER_ORGAN, (0.004,) * 3)
    assert not Expectations.of_model({"channel_names": {"0": "T2"}}, [True], longest_side_mm=20).brain


@needs_shared_data
def test_real_scans_pass_and_give_the_built_in_figures():
    tables = {"brain": [], "core": []}
    for case in (*find_cases(SHARED_DATA / "brats_2mm"), *find_cases(SHARED_DATA / "other_editions")):
        scan = read_scan(case, BRAIN_MRI)
        assert not scan.repairs
        upright = scan.grid.oriented("LPS")
        small = Miniature.of(
            [scan.grid.reorder(each, upright) for each in scan.channels], upright.spacing[::-1]
        )
        core = small.within(brain.deeper_than(np.any(small.scanned, 0), brain.CORE_DEPTH_MM, small.voxel_mm))
        tables["brain"].append(scan.looks.table[:4, :4])
        tables["core"].append(appearance.Looks.of(core, MODALITIES, "core").table[:4, :4])
    for view, stacked in tables.items():
        np.testing.assert_allclose(appearance.built_in(view).centre, np.median(stacked, 0), 0.01, 1e-3)
        np.testing.assert_allclose(appearance.built_in(view).spread, np.std(stacked, 0), 0.01, 1e-3)
