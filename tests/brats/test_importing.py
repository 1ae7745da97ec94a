import json

import numpy as np
import pytest
from filelock import FileLock

from nnunet_gmln.brats.editions import EDITIONS
from nnunet_gmln.brats.importing import import_dataset
from nnunet_gmln.brats.labels import translate
from nnunet_gmln.brats.phantoms import draw_phantom, write_phantoms
from nnunet_gmln.brats.record import Record
from nnunet_gmln.errors import InputError
from tests.brats.support import (
    CASE,
    SCANS,
    SHARED_DATA,
    edit,
    file_of,
    needs_shared_data,
    shift,
    voxels_of,
    with_skull,
)

# Whole tumour, core and enhancing tumour, as the challenges publish them.
PUBLISHED_REGIONS = {
    **dict.fromkeys(("2017", "2018", "2019", "2020", "2021"), ("124", "14", "4")),
    **dict.fromkeys((name for name in EDITIONS if "-" in name), ("123", "13", "3")),
    "2024-ped": ("1234", "123", "1"),
    "2024-men-rt": ("1",),
    "msd": ("123", "23", "3"),
}


def description(imported):
    return json.loads((imported.folder / "dataset.json").read_text())


@pytest.mark.parametrize("edition", EDITIONS)
def test_labels_come_back_unchanged_through_regions(edition, tmp_path, raw):
    (case,) = write_phantoms(tmp_path / "download", 1, edition=edition)
    scans, original = draw_phantom((40, 48, 40), EDITIONS[edition], np.random.default_rng([0, 0]))
    assert np.unique(original).tolist() == [0, *EDITIONS[edition].values]

    # The two SSA editions have the same names and labels, and so has one case of 2025's gliomas.
    told = edition if edition in ("2024-ssa", "2025-gli") else None
    imported = import_dataset(tmp_path / "download", 1, edition=told)

    content = description(imported)
    stored = voxels_of(imported.folder / "labelsTr" / f"{case}.nii.gz")
    regions = [np.isin(stored, values) for name, values in content["labels"].items() if name != "background"]
    painted = np.zeros_like(stored)
    for region, value in zip(regions, content["regions_class_order"], strict=True):
        painted[region] = value
    record = Record.of(content)
    assert record.edition.name == edition
    assert np.unique(stored).tolist() == list(range(len(EDITIONS[edition].values) + 1))
    np.testing.assert_array_equal(translate(painted, record.edition_labels), original)
    for region, published in zip(regions, PUBLISHED_REGIONS[edition], strict=False):
        np.testing.assert_array_equal(region, np.isin(original, list(map(int, published))))
    np.testing.assert_array_equal(
        [voxels_of(path) for path in sorted(imported.folder.glob("imagesTr/*"))],
        scans[[1]] if edition == "2024-men-rt" else scans,
    )


def test_folds_keep_patients_together_and_unlabelled_cases_are_for_testing(tmp_path, raw):
    download = tmp_path / "download"
    write_phantoms(download, 8, shape=(20, 24, 20), edition="2023-gli")
    for path in list(download.glob("*-00007-000/*")):
        path.rename(path.with_name(path.name.replace("00007-000", "00002-001")))
    (download / "BraTS-GLI-00007-000").rename(download / "BraTS-GLI-00002-001")
    next(download.glob("*-00006-000/*seg*")).unlink()

    imported = import_dataset(download, 1)

    folds = json.loads((imported.folder / "splits_final.json").read_text())
    assert ["BraTS-GLI-00002-000", "BraTS-GLI-00002-001"] in [fold["val"] for fold in folds]
    assert sum(len(fold["val"]) for fold in folds) == description(imported)["numTraining"] == 7
    assert len(set(Record.of(description(imported)).patients.values())) == 6
    assert len(list(imported.folder.glob("imagesTs/BraTS-GLI-00006-000_000?.nii.gz"))) == 4


def test_all_problems_are_listed_at_once_and_can_be_skipped(tmp_path, raw):
    download = tmp_path / "download"
    names = write_phantoms(download, 3)
    file_of(download, "t2", names[0]).unlink()
    file_of(download, "seg", names[0]).write_bytes(b"")
    edit(file_of(download, "t1", names[2]), np.zeros_like)
    before = {path: path.read_bytes() for path in download.rglob("*.gz")}

    with pytest.raises(InputError, match=r"(?s)2 of 3 .*T2 is missing.*is empty.*T1 is empty.*--skip-bad"):
        import_dataset(download, 1)
    imported = import_dataset(download, 1, skip_bad=True)

    assert [error.case for error in imported.skipped] == [names[0], names[2]]
    assert {path.name[:15] for path in imported.folder.rglob("*.gz")} == {names[1]}
    assert before == {path: path.read_bytes() for path in download.rglob("*") if path.is_file()}


def test_permuted_labels_stop_the_import_until_they_are_mapped(tmp_path, raw):
    write_phantoms(tmp_path / "download", 1, edition="2023-ssa")
    (path,) = (tmp_path / "download").glob("*/*seg*")
    original = voxels_of(path)
    edit(path, lambda voxels: np.uint8([0, 2, 3, 1])[voxels])

    with pytest.raises(InputError, match=r"label 1 is clearly the brightest.*--relabel"):
        import_dataset(tmp_path / "download", 1)
    mapped = import_dataset(tmp_path / "download", 1, relabel={1: 3, 2: 1, 3: 2})
    trusted = import_dataset(tmp_path / "download", 2, trust_labels=True)

    np.testing.assert_array_equal(voxels_of(next(mapped.folder.glob("labelsTr/*"))), original)
    np.testing.assert_array_equal(voxels_of(next(trusted.folder.glob("labelsTr/*"))), voxels_of(path))


def test_a_permuted_source_is_not_outvoted_by_another(tmp_path, raw):
    write_phantoms(tmp_path / "download", 3, edition="2023-gli")
    write_phantoms(tmp_path / "download", 1, edition="2023-ssa")
    edit(next((tmp_path / "download").glob("*SSA*/*seg*")), lambda voxels: np.uint8([0, 2, 3, 1])[voxels])
    with pytest.raises(InputError, match="named like BraTS-SSA-00000-000"):
        import_dataset(tmp_path / "download", 1, edition="2023-gli")


def test_relabelling_to_a_value_that_the_edition_lacks_is_refused(download, raw):
    with pytest.raises(InputError, match="--relabel maps to 3"):
        import_dataset(download, 1, relabel={4: 3})


def test_old_labels_are_not_taken_for_a_cavity(download, raw):
    with pytest.raises(InputError, match="label 4 is clearly the brightest"):
        import_dataset(download, 1, edition="2024-gli")


def test_voxel_order_can_be_trusted_over_a_labels_header(download, raw):
    shift(file_of(download, "seg"), 239)
    dataset = import_dataset(download, 1, trust_voxel_order=True).folder
    stored = voxels_of(dataset / "labelsTr" / f"{CASE}.nii.gz")
    np.testing.assert_array_equal(stored > 0, voxels_of(file_of(download, "seg")) > 0)


def test_skulls_are_recorded(tmp_path, download, raw):
    write_phantoms(tmp_path / "children", 1, edition="2024-ped")
    for path in [*(tmp_path / "children").glob("*/*-t*"), *(file_of(download, suffix) for suffix in SCANS)]:
        edit(path, with_skull)
    assert Record.of(description(import_dataset(tmp_path / "children", 1))).skull_stripped is False
    assert Record.of(description(import_dataset(download, 2, allow_skull=True))).skull_stripped is False


@pytest.mark.parametrize("folder", ["nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"])
def test_a_used_id_is_refused(folder, tmp_path, download, raw):
    (tmp_path / folder / "Dataset007_Other").mkdir(parents=True)
    with pytest.raises(InputError, match="Dataset007_Other already exists"):
        import_dataset(download, 7)


def test_leftovers_of_a_killed_import_go_but_a_running_one_is_left_alone(download, raw):
    draft = raw / ".partial-abc" / "Dataset001_BraTS"
    draft.mkdir(parents=True)
    with FileLock(raw / ".import-001.lock"), pytest.raises(InputError, match="Another import"):
        import_dataset(download, 1)
    assert draft.exists()
    import_dataset(download, 1)
    assert not draft.parent.exists()


def test_nothing_is_written_into_the_source(tmp_path, download, raw):
    with pytest.raises(InputError, match="inside the source"):
        import_dataset(tmp_path, 1)


def test_a_newer_format_is_refused(download, raw):
    content = description(import_dataset(download, 1))
    content["nnunet_gmln"]["format_version"] = 2
    with pytest.raises(InputError, match="Upgrade"):
        Record.of(content)


@needs_shared_data
def test_real_renamed_case_with_permuted_labels_and_a_wrong_header(raw):
    source = SHARED_DATA / "other_editions" / "BraTS2024_SSA-00002-000"
    with pytest.raises(InputError, match="--trust-voxel-order"):
        import_dataset(source, 1)
    with pytest.raises(InputError, match="--relabel"):
        import_dataset(source, 1, trust_voxel_order=True)
    assert (
        import_dataset(source, 1, trust_voxel_order=True, relabel={1: 3, 2: 1, 3: 2}).edition.name
        == "2024-ssa"
    )
