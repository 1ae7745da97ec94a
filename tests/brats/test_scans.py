"""Finding and reading cases for a model."""

import json
import shutil
from itertools import permutations, product

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from nnunet_gmln.prediction.layout import Layout
from nnunet_gmln.scans.cases import case_from_files, find_cases
from nnunet_gmln.scans.checking import CaseError, read_scan
from nnunet_gmln.scans.expectations import Expectations
from nnunet_gmln.scans.volumes import write_volume
from tests.brats.support import (
    CASE,
    SCANS,
    edit,
    file_of,
    read_with_nnunet,
    save,
    store_as,
    voxels_of,
    with_skull,
)

ORIENTATIONS = ["".join(code) for axes in permutations(("RL", "AP", "SI")) for code in product(*axes)]
REORIENTED = Layout.of("SimpleITKIOWithReorient", is_brain=False)
CT = Expectations.of_model({"channel_names": {"0": "CT"}}, [False])


def read_only_case(root, expected=None):
    expected = expected or Expectations()
    (case,) = find_cases(root, expected.channels)
    return read_scan(case, expected)


def numbered(download, folder, numbers):
    folder.mkdir(parents=True)
    for suffix, number in zip(SCANS, numbers, strict=True):
        shutil.copy(file_of(download, suffix), folder / f"{CASE}_{number:04}.nii.gz")
    return folder


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_oblique_scans_read_as_in_nnunet_and_masks_go_back_in_place(orientation, tmp_path):
    random = np.random.default_rng(ORIENTATIONS.index(orientation))
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec(random.uniform(-0.2, 0.2, 3)).as_matrix() * (0.7, 0.9, 4.5)
    affine[:3, 3] = random.uniform(-200, 200, 3)
    path = save(tmp_path / "in" / "liver 1.nii.gz", random.integers(-999, 999, (5, 6, 7), np.int16), affine)
    store_as(path, orientation)

    scan = read_only_case(path, CT)
    array, _ = REORIENTED.for_network(scan)
    mask = REORIENTED.as_input(array[0] > 0, scan.grid).view(np.uint8)
    write_volume(tmp_path / "mask.nii.gz", mask, scan.template)
    _, properties = REORIENTED.as_the_reader_has_it(mask, scan.template)

    expected_array, expected_properties = read_with_nnunet([path])
    np.testing.assert_array_equal(array, expected_array, strict=True)
    assert properties == expected_properties
    assert scan.name == "liver 1"
    np.testing.assert_array_equal(voxels_of(tmp_path / "mask.nii.gz"), voxels_of(path) > 0)
    np.testing.assert_array_equal(nibabel.load(tmp_path / "mask.nii.gz").affine, nibabel.load(path).affine)


def test_other_formats_of_nnunet(tmp_path):
    voxels = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
    sitk.WriteImage(sitk.GetImageFromArray(voxels), tmp_path / "a_0000.nrrd")
    np.testing.assert_array_equal(read_only_case(tmp_path, CT).channels[0], voxels)


def test_names_numbers_and_given_files_agree(download, tmp_path):
    expected, _ = read_with_nnunet(file_of(download, suffix) for suffix in SCANS)
    given = case_from_files({suffix.upper(): file_of(download, suffix) for suffix in reversed(SCANS)})
    assert given.name == CASE
    for scan in (
        read_only_case(download),
        read_only_case(numbered(download, tmp_path / "numbered", range(4))),
        read_scan(given, Expectations()),
    ):
        np.testing.assert_array_equal(REORIENTED.for_network(scan)[0], expected)


def test_channels_follow_the_models_order_and_spelling(download):
    model = Expectations.of_model({"channel_names": {"1": "t1gd", "0": "Flair"}}, [True, True])
    expected, _ = read_with_nnunet(file_of(download, suffix) for suffix in ("flair", "t1ce"))
    np.testing.assert_array_equal(REORIENTED.for_network(read_only_case(download, model))[0], expected)
    assert model.skull_stripped


def test_numbers_follow_the_dataset_that_holds_them(download, tmp_path):
    images = numbered(download, tmp_path / "dataset" / "imagesTs", (1, 2, 3, 0))
    declared = {"channel_names": dict(enumerate(("FLAIR", "T1w", "t1gd", "T2w")))}
    (images.parent / "dataset.json").write_text(json.dumps(declared))
    np.testing.assert_array_equal(read_only_case(images).channels, read_only_case(download).channels)


def test_a_gap_in_the_numbers_is_refused(download, tmp_path):
    with pytest.raises(CaseError, match=r"(?s)_0004.nii.gz: .*0000 to 0003.*T1ce is missing"):
        read_only_case(numbered(download, tmp_path / "numbered", (0, 2, 3, 4)))


def test_skulls_are_judged_against_the_training_data(download):
    with pytest.raises(CaseError, match="trained on whole heads"):
        read_only_case(download, Expectations(skull_stripped=False))
    assert read_only_case(download, Expectations(skull_stripped=None)).skull_stripped
    edit(file_of(download, "t1"), with_skull)
    with pytest.raises(CaseError, match="not skull-stripped"):
        read_only_case(download)
    assert read_only_case(download, Expectations(skull_stripped=False)).skull_stripped is False
