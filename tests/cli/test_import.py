import json
import shutil

import pytest

from nnunet_gmln.brats.phantoms import write_phantoms
from nnunet_gmln.brats.record import Record
from tests.brats.support import FILES, edit, file_of, run_without_torch, store_as, use_nnunet_folders


@pytest.fixture
def download(tmp_path, monkeypatch):
    use_nnunet_folders(tmp_path, monkeypatch)
    write_phantoms(tmp_path / "download [old]", 5, shape=(20, 24, 20))
    return tmp_path / "download [old]"


def test_census_and_next_command(download, tmp_path):
    result = run_without_torch("import", download, "--dataset-id", 7, "--split", "nnunet")
    assert result.returncode == 0, result.stderr
    for line in ("edition 2021", "Training cases: 5; patients: 5", "Five folds by case", "preprocess -d 7"):
        assert line in result.stdout
    assert (tmp_path / "nnUNet_raw" / "Dataset007_BraTS" / "splits_final.json").is_file()


def test_a_bad_case_gives_a_message_and_can_be_skipped(download):
    file_of(download, "t2").write_text("<html>")
    refused = run_without_torch("import", download, "--dataset-id", 7)
    assert refused.returncode == 1
    assert str(file_of(download, "t2")) in refused.stderr
    assert "Traceback" not in refused.stderr

    skipped = run_without_torch("import", download, "--dataset-id", 7, "--skip-bad")
    assert skipped.returncode == 0
    assert "Skipped BraTS2021_00000" in skipped.stderr
    assert "No folds" in skipped.stdout


def test_unset_nnunet_raw(download, monkeypatch):
    monkeypatch.delenv("nnUNet_raw")
    assert "export nnUNet_raw=" in run_without_torch("import", download, "--dataset-id", 7).stderr


def test_copies_and_a_missing_tissue_are_noticed(download, tmp_path):
    write_phantoms(download, 6, shape=(20, 24, 20))
    for suffix in FILES:
        original, copy = file_of(download, suffix), file_of(download, suffix, "BraTS2021_00005")
        shutil.copy(original, copy)
        store_as(copy, "RAS")
    for label in download.glob("*/*_seg.nii.gz"):
        edit(label, lambda voxels: voxels * (voxels != 1))
    result = run_without_torch("import", download, "--dataset-id", 7)
    assert "several names: BraTS2021_00000, BraTS2021_00005." in result.stdout
    assert "No case has label 1" in result.stdout
    dataset = tmp_path / "nnUNet_raw" / "Dataset007_BraTS"
    folds = json.loads((dataset / "splits_final.json").read_text())
    assert ["BraTS2021_00000", "BraTS2021_00005"] in [fold["val"] for fold in folds]
    assert Record.of(json.loads((dataset / "dataset.json").read_text())).appearance.view == "brain"


def test_a_dataset_that_is_swapped_throughout(download):
    for t2 in download.glob("*/*_t2.nii.gz"):
        flair = t2.with_name(t2.name.replace("t2", "flair"))
        contents = t2.read_bytes(), flair.read_bytes()
        flair.write_bytes(contents[0])
        t2.write_bytes(contents[1])
    refused = run_without_torch("import", download, "--dataset-id", 7)
    assert refused.stderr.count("order that fits is T1, T1ce, FLAIR, T2") == 5
    assert (
        "accepted on trust"
        in run_without_torch("import", download, "--dataset-id", 7, "--trust-scans").stdout
    )
