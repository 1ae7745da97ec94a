"""`nnunet-gmln predict` on several cases: failures, reruns, and what it must not overwrite."""

import csv
import json
import shutil

import nibabel
import pytest
import torch
from matplotlib.image import imread
from typer.testing import CliRunner

from nnunet_gmln import workspace
from nnunet_gmln.brats.postprocessing import POSTPROCESSING_FILE, Postprocessing
from nnunet_gmln.cli.main import app
from tests.brats.support import CASE, SCANS, file_of, voxels_of


@pytest.fixture
def predict(shared_lab, monkeypatch, tmp_path):
    for name in workspace.FOLDERS:
        monkeypatch.delenv(name, raising=False)

    def invoke(*arguments, model=None):
        words = ["predict", model or shared_lab.model(), *arguments, tmp_path / "out", "--preset", "fast"]
        return CliRunner().invoke(app, list(map(str, words)))

    return invoke


def volumes(folder):
    with (folder / "volumes.csv").open() as file:
        return {row.pop("case"): row for row in csv.DictReader(file)}


def test_a_bad_case_stops_no_other_and_a_rerun_does_the_rest(predict, scans, tmp_path):
    spoiled, out = file_of(scans, "t2"), tmp_path / "out"
    content = spoiled.read_bytes()
    spoiled.write_bytes(content[:200])
    result = predict(scans)
    assert result.exit_code != 0 and f"{CASE}: {spoiled}" in str(result.exception)
    assert len(list(out.glob("*.nii.gz"))) == len(volumes(out)) == 2

    spoiled.write_bytes(content)
    (out / "BraTS2021_00001.nii.gz").unlink()  # as after a kill just before the mask
    assert "Predicted 2, already done 1, failed 0" in predict(scans).output
    mask = nibabel.load(out / f"{CASE}.nii.gz")
    assert (mask.affine == nibabel.load(spoiled).affine).all()
    assert set(mask.get_fdata().ravel()) <= {0, 1, 2, 4}
    millilitres = (mask.get_fdata() > 0).sum() * torch.tensor(mask.header.get_zooms()).prod().item() / 1000
    assert float(volumes(out)[CASE]["whole_tumor_ml"]) == pytest.approx(millilitres, abs=1e-2) != 0

    shutil.copy(file_of(scans, "t2", "BraTS2021_00001"), spoiled)
    assert "Predicted 1, already done 2" in predict(scans).output


def test_other_masks_are_neither_reused_nor_overwritten(predict, scans, tmp_path):
    mask = tmp_path / "out" / f"{CASE}.nii.gz"
    mask.parent.mkdir()
    mask.write_text("drawn by hand")
    assert "is not ours" in str(predict(scans / CASE).exception)
    assert mask.read_text() == "drawn by hand"
    assert predict(scans / CASE, "--overwrite").exit_code == 0
    assert "another model" in str(predict(scans / CASE, "--fold", 0).exception)


def test_files_by_modality_and_overlays(predict, scans, tmp_path):
    assert predict(*(f"{suffix}={file_of(scans, suffix)}" for suffix in SCANS), "--overlays").exit_code == 0
    picture = imread(tmp_path / "out" / f"{CASE}.png")
    assert (picture[..., 0] != picture[..., 2]).any()  # coloured where the mask is


def test_logits_that_are_not_finite_are_an_error(predict, shared_lab, scans, tmp_path):
    model = shutil.copytree(shared_lab.model(), tmp_path / "model")
    checkpoint = torch.load(model / "fold_1" / "checkpoint_final.pth")
    checkpoint["network_weights"]["decoder.norm.bias"][0] = torch.nan
    torch.save(checkpoint, model / "fold_1" / "checkpoint_final.pth")
    assert "not finite" in str(predict(scans / CASE, model=model).exception)
    assert not list(tmp_path.glob("out/*.nii.gz"))


def test_postprocessing(predict, shared_lab, scans, tmp_path):
    model = shutil.copytree(shared_lab.model(), tmp_path / "model")
    (model / POSTPROCESSING_FILE).unlink(missing_ok=True)
    assert "compare" in str(predict(scans / CASE, "--postprocess", model=model).exception)
    for fold in ("fold_0", "fold_1"):  # so that all tumour is enhancing
        checkpoint = torch.load(model / fold / "checkpoint_final.pth")
        for key in ("decoder.seg_layers.0.weight", "decoder.seg_layers.0.bias"):
            checkpoint["network_weights"][key][2] = checkpoint["network_weights"][key][0]
        torch.save(checkpoint, model / fold / "checkpoint_final.pth")
    (model / POSTPROCESSING_FILE).write_text(json.dumps(Postprocessing(min_enhancing_ml=1e6).to_json()))
    assert predict(scans / CASE, "--postprocess", model=model).exit_code == 0
    assert set(voxels_of(tmp_path / "out" / f"{CASE}.nii.gz").ravel()) == {0, 1}
