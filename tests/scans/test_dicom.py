"""DICOM series are found, matched to channels without a guess, and read whole or not at all."""

import shutil

import numpy as np
import pytest

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.cases import case_from_files, find_cases, why_unused
from nnunet_gmln.scans.dicom import find_series
from nnunet_gmln.scans.dicom_volumes import read_series
from nnunet_gmln.scans.volumes import Volume
from tests.scans.heads import grid, write_series
from tests.scans.test_discovery import PLAIN, others, write
from tests.scans.test_table import content, printed

DESCRIPTIONS = {"T1": "AX T1 SE", "T1ce": "AX T1 SE +C", "T2": "t2_tse_tra", "FLAIR": "Ax T2 FLAIR"}


def volume(seed=0, slices=3):
    random = np.random.default_rng(seed)
    on = grid((12, 10, slices), (0.5, 0.75, 4.0), random.uniform(-100, 100, 3), random.uniform(-50, 50, 3))
    return Volume(random.integers(0, 3000, on.size[::-1], np.int16), on)


def write_study(pattern, first=1, **options):
    for number, description in enumerate(DESCRIPTIONS.values(), first):
        write_series(pattern(number), volume(number), description, number=number, **options)


def described(case):
    return {
        key: " | ".join(each.series.description for each in found) for key, found in case.channels.items()
    }


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_slices_are_stacked_by_position(seed, tmp_path):
    written = volume(seed, 7)
    (series,) = find_series(write_series(tmp_path, written, "T2"))
    read = read_series(series)
    np.testing.assert_array_equal(read.voxels, written.voxels)
    for part in ("spacing", "origin", "direction"):
        np.testing.assert_allclose(getattr(read.grid, part), getattr(written.grid, part), atol=1e-5)


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda files: files[2].unlink(), "a slice is missing: slices 2 and 3 lie 8 mm apart, and others 4"),
        (lambda files: cut(files[2], 200), "a slice is missing"),
        (lambda files: cut(files[0], -60), "cut short"),
        (lambda files: shutil.copy(files[1], f"{files[1]} (1)"), "several images at one position"),
        (lambda files: [path.unlink() for path in files[1:]], "only one slice"),
    ],
)
def test_a_broken_series_is_refused(spoil, cause, tmp_path):
    spoil(write_series(tmp_path, volume(slices=6), "T2"))
    (case,) = find_cases(tmp_path)
    with pytest.raises(InputError, match=cause):
        read_series(case.channels["T2"][0].series)


@pytest.mark.parametrize("folder", ["", "DICOM/ST0/SE{}", "scans/{}/resources/DICOM"])
def test_series_are_matched_by_description_in_any_folders(folder, tmp_path):
    root = tmp_path / "in"
    for patient in ("p1", "p2"):
        write_study(lambda number, patient=patient: root / patient / folder.format(number), patient=patient)
    (other, *_) = sorted(
        write_series(root / "p1" / folder.format(9), volume(), "ep2d_diff", number=9, patient="p1")
    )

    cases = find_cases(root)

    assert [(case.name[:2], described(case)) for case in cases] == [
        ("p1", DESCRIPTIONS),
        ("p2", DESCRIPTIONS),
    ]
    assert why_unused(root, cases) == {other: 'DICOM series 9 "ep2d_diff" of 3 files'}
    np.testing.assert_array_equal(read_series(cases[0].channels["T2"][0].series).voxels, volume(3).voxels)
    (tmp_path / "cases.csv").write_text(printed("cases", root).stdout)
    assert content(find_cases(tmp_path / "cases.csv")) == content(cases)


@pytest.mark.parametrize(
    ("folder", "description", "agent", "channel"),
    [
        ("t1c", "MPRAGE", "", "T1ce"),
        ("t1c", "T1 SE", "Gadovist", "T1ce"),
        ("5", "POST GAD xy T1", "", "T1ce"),
        ("5", "T1 W/O CONTRAST", "Gadovist", "T1"),
        ("5", "t2_tirm_tra_dark-fluid", "", "FLAIR"),
        ("5", "T1 SE", "Gadovist", None),
        ("t1", "T1 post", "", None),
        ("5", "Ax T1 FLAIR", "", None),
        ("5", "T2* GRE", "", None),
        ("5", "MPRAGE", "", None),
    ],
)
def test_a_series_is_never_guessed(folder, description, agent, channel, tmp_path):
    write_series(tmp_path / "p1" / folder, volume(), description, tags={"0018|0010": agent})
    (case,) = find_cases(tmp_path)
    assert list(case.channels) == [channel] * bool(channel)


def test_two_series_for_a_channel_both_stay(tmp_path):
    write_study(lambda _: tmp_path)
    write_series(tmp_path, volume(), "COR T2", number=7)
    assert described(*find_cases(tmp_path))["T2"] == "t2_tse_tra | COR T2"


def test_people_and_days_in_one_folder_stay_apart_and_unnamed(tmp_path):
    root = tmp_path / "in"
    write_study(lambda _: root, 1, patient="Miller^Ann", day="20220304")
    write_study(lambda _: root, 5, patient="Miller^Ann", day="20210506")
    write_series(root, volume(), "T2 Okafor 20200102", number=9, patient="Okafor^Ben")

    cases, output = find_cases(root), printed("cases", root).output

    assert [(case.name, case.patient, len(case.channels)) for case in cases] == [
        ("in_person1_visit1", "in_person1", 4),
        ("in_person1_visit2", "in_person1", 4),
        ("in_person2", "in_person2", 1),
    ]
    assert cases[0].channels["T1"][0].series.number == "5"
    for detail in ("Miller", "Okafor", "MRN", "20220304", "20200102", "3680043"):
        assert detail not in output + repr(cases)
    mixed = case_from_files({"t1": cases[0].channels["T1"][0].path, "t2": cases[2].channels["T2"][0].path})
    assert "different patients" in mixed.problems[0]


@pytest.mark.parametrize("folder", ["", "{}"])
def test_exports_with_equal_headers_stay_apart(folder, tmp_path):
    for case in "ab":
        write_study(lambda number, case=case: tmp_path / case / folder.format(number))
    assert {case.name: described(case) for case in find_cases(tmp_path)} == dict.fromkeys("ab", DESCRIPTIONS)


def test_converted_files_win_over_their_series(tmp_path):
    write(tmp_path, [*others("nifti/p1/{}", PLAIN), *others("p2/p2_{}", PLAIN)])
    for folder in ("dicom/p1/study", "p2/export", "dicom/p3"):
        write_study(lambda _, folder=folder: tmp_path / folder, patient=folder)
    cases = find_cases(tmp_path)
    assert {case.name: len(case.files) for case in cases} == {"p1": 5, "p2": 5, "p3": 12}
    assert len(why_unused(tmp_path, cases)) == 8


def test_a_folder_stands_for_its_only_series(tmp_path):
    write_study(lambda number: tmp_path / "p1" / str(min(number, 3)))
    case = case_from_files({name: tmp_path / "p1" / str(n) for n, name in enumerate(("t1", "t1c", "t2"), 1)})
    assert (case.name, described(case)) == ("p1", {"T1": "AX T1 SE", "T1ce": "AX T1 SE +C"})
    assert "holds 2 readable DICOM series" in case.problems[0]
