import pytest

from nnunet_gmln.brats.phantoms import write_phantoms
from tests.brats.support import file_of, run_without_torch, use_nnunet_folders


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
