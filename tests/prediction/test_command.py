"""`nnunet-gmln predict` on several cases: failures, reruns, and what it must not overwrite."""

import csv
import errno
import json
import os
import shutil
from zipfile import ZipFile

import nibabel
import numpy as np
import pytest
import torch
from matplotlib.image import imread
from typer.testing import CliRunner

from nnunet_gmln import workspace
from nnunet_gmln.brats.postprocessing import POSTPROCESSING_FILE, Postprocessing
from nnunet_gmln.cli.main import app
from nnunet_gmln.prediction import Segmenter, segmentation
from nnunet_gmln.scans.volumes import read_volume
from tests.brats.support import CASE, SCANS, edit, file_of, save, voxels_of


@pytest.fixture
def predict(shared_lab, monkeypatch, tmp_path):
    for name in workspace.FOLDERS:
        monkeypatch.delenv(name, raising=False)

    def invoke(*arguments, model=None, out=tmp_path / "out"):
        words = ["predict", model or shared_lab.model(), *arguments, out, "--preset", "fast"]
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

    edit(spoiled, lambda voxels: voxels * 2)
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


def test_a_doubtful_scan_is_refused_or_flagged_and_corrected_roles_are_predicted_anew(
    predict, scans, tmp_path
):
    def by_role(*suffixes):
        return [f"{role}={file_of(scans, suffix)}" for role, suffix in zip(SCANS, suffixes, strict=True)]

    swapped = by_role("t1ce", "t1", "t2", "flair")
    refusal = str(predict(*swapped).exception)
    assert "order that fits is T1ce, T1, T2, FLAIR" in refusal and "--trust-scans" in refusal
    assert f"Flagged {CASE}: accepted on trust" in predict(*swapped, "--trust-scans").output
    assert "swapped" in volumes(tmp_path / "out")[CASE]["flags"]
    assert "swapped" in str(predict(*swapped).exception)
    assert "Predicted 1," in predict(*by_role(*SCANS)).output
    assert "swapped" not in (row := volumes(tmp_path / "out")[CASE])["flags"] and row["patient"]
    assert "already done 1" in predict(*by_role(*SCANS)).output


def test_an_edited_mask_is_kept_and_a_cut_one_is_made_again(predict, scans, tmp_path):
    mask = tmp_path / "out" / f"{CASE}.nii.gz"
    predict(scans / CASE)
    predicted = mask.read_bytes()
    for length in (len(predicted) // 2, 1, 0):
        mask.write_bytes(predicted[:length])
        assert "Predicted 1," in predict(scans / CASE).output and mask.read_bytes() == predicted

    edit(mask, np.zeros_like)
    assert "already done 1" in predict(scans / CASE).output
    row = volumes(mask.parent)[CASE]
    assert "edited" in row["flags"] and float(row["whole_tumor_ml"]) == 0
    os.utime(file_of(scans, "t1"), (1, 1))
    assert "was edited" in str(predict(scans / CASE).exception) and not voxels_of(mask).any()
    assert predict(scans / CASE, "--overwrite").exit_code == 0 and mask.read_bytes() == predicted

    (mask.parent / ".receipts" / f"{CASE}.json").write_text("")
    assert "receipt is damaged" in str(predict(scans / CASE).exception)


def test_a_full_disk_leaves_the_earlier_mask(predict, scans, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    predict(scans / CASE, "--overlays")
    before = {path: path.read_bytes() for path in tmp_path.glob(f"out/{CASE}.*")}
    with monkeypatch.context() as full:
        full.setattr(segmentation, "write_volume", fail)
        assert f"{CASE}.nii.gz" in str(predict(scans / CASE, "--overwrite").exception)
    assert len(before) == 2 and all(path.read_bytes() == content for path, content in before.items())
    assert "already done 1" in predict(scans / CASE, "--overlays").output


def test_no_case_is_dropped_or_stops_the_others(predict, scans, monkeypatch):
    for name, change, factor in (
        ("metres", np.copy, 1e-3),
        ("microns", np.copy, 1e3),
        ("slice", lambda x: x[..., 9:10], 1),
    ):
        for suffix in SCANS:
            affine = nibabel.load(file_of(scans, suffix)).affine @ np.diag([factor] * 3 + [1])
            save(file_of(scans, suffix, name), change(voxels_of(file_of(scans, suffix))), affine)
    (scans / "dangling_00003").symlink_to("gone")
    (scans / "loop_00004").symlink_to("loop_00004")
    (inside := scans / "site2").mkdir()
    shutil.move(scans / "BraTS2021_00002", inside)
    finish = Segmenter.finish
    monkeypatch.setattr(
        Segmenter,
        "finish",
        lambda s, p, *a, **k: 1 / 0 if p.admitted.scan.name == CASE else finish(s, p, *a, **k),
    )
    for counts in ("Predicted 2, already done 0, failed 6", "Predicted 0, already done 2, failed 6"):
        result = predict(scans, "--trust-scans", out=inside)
        assert counts in result.output and "Not part" not in result.output
        assert all(
            name in str(result.exception) for name in ("metres", "microns", "slice", "dangling", "loop", CASE)
        )


def test_another_editions_labels_and_a_submission(predict, scans, tmp_path):
    predict(scans, "--probabilities", out=tmp_path / "own")
    assert (
        not (tmp_path / "own" / "dataset.json").exists() and (tmp_path / "own/nnunet/dataset.json").exists()
    )
    assert predict(scans, "--labels", "2024-ped", "--submission", tmp_path / "masks.zip").exit_code == 0
    own, other = (read_volume(tmp_path / folder / f"{CASE}.nii.gz") for folder in ("own", "out"))
    assert (own.edition, other.edition) == ("2021", "2024-ped") and own.voxels.any()
    np.testing.assert_array_equal(np.array([0, 2, 4, 0, 1])[own.voxels], other.voxels)
    assert volumes(tmp_path / "own") == volumes(tmp_path / "out")
    assert '1 0 114 178 1 1 1 "enhancing tumour"' in (tmp_path / "out" / "colours_itksnap.txt").read_text()
    assert "4 oedema 204 121 167 255" in (tmp_path / "out" / "colours_slicer.ctbl").read_text()
    with ZipFile(tmp_path / "masks.zip") as archive:
        assert archive.namelist() == [f"BraTS2021_0000{index}.nii.gz" for index in range(3)]
        assert archive.read(f"{CASE}.nii.gz") == (tmp_path / "out" / f"{CASE}.nii.gz").read_bytes()

    assert "another model, setting" in str(predict(scans).exception)
    assert "no labels for" in str(predict(scans, "--labels", "2024-men-rt").exception)
    file_of(scans, "t1").unlink()
    assert "was not written" in str(
        predict(scans, "--submission", tmp_path / "new.zip", out=tmp_path / "a").exception
    )
    assert not (tmp_path / "new.zip").exists()
    for suffix in SCANS:
        shutil.copy(file_of(scans, suffix, "BraTS2021_00001"), scans / f"anna_{suffix}.nii.gz")
    assert "none of their own: anna" in str(predict(scans, "--submission", tmp_path / "new.zip").exception)
