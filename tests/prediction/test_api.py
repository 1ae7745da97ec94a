"""Arrays lie as the input does, and what is written for nnU-Net's tools is right for them."""

import json
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from typer.testing import CliRunner

from nnunet_gmln.cli.main import app
from nnunet_gmln.errors import InputError
from nnunet_gmln.prediction import Segmenter
from nnunet_gmln.results.bundle import write_bundle
from nnunet_gmln.results.loading import load_model
from nnunet_gmln.results.model import FoldFacts
from tests.brats.support import CASE, SCANS, edit, file_of, store_as, voxels_of


@pytest.fixture(scope="module")
def segmenter(shared_lab):
    return Segmenter(shared_lab.model(), preset="fast", folds=[0])


def bundle_with(lab, path, change):
    model = load_model(lab.model(), [0])
    change(model.description)
    write_bundle(model, path)
    return path


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "PIR"])
def test_every_form_of_input_gets_arrays_that_lie_like_it(orientation, segmenter, scans, tmp_path):
    files = {suffix: file_of(scans, suffix) for suffix in SCANS}
    segmenter.segment(files).save(reference := tmp_path / "reference.nii.gz")
    for path in (reference, *files.values()):
        store_as(path, orientation)
    expected = voxels_of(reference)
    assert not np.array_equal(expected, expected[::-1, ::-1])
    for given, axes in (
        (files, (2, 1, 0)),
        ({name: sitk.ReadImage(path) for name, path in files.items()}, (2, 1, 0)),
        ({name: nibabel.load(path) for name, path in files.items()}, (0, 1, 2)),
        ({name: (voxels_of(path), nibabel.load(path).affine) for name, path in files.items()}, (0, 1, 2)),
    ):
        result = segmenter.segment(given, probabilities=True)
        np.testing.assert_array_equal(result.mask, expected.transpose(axes))
        np.testing.assert_array_equal((result.probabilities > 0.5).any(axis=0), result.mask > 0)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(result.to_sitk()).T, expected)
        np.testing.assert_array_equal(result.to_nibabel().dataobj, expected)
        np.testing.assert_allclose(result.to_nibabel().affine, nibabel.load(reference).affine, atol=1e-4)


def test_images_in_memory_are_checked_like_files(segmenter, scans):
    images = {suffix: nibabel.load(file_of(scans, suffix)) for suffix in SCANS}
    for change, cause in (
        ({"t1ce": images["t1"]}, "t1ce: T1ce is the same image as T1"),
        ({"t2": voxels_of(file_of(scans, "t2"))}, "t2: it is no SimpleITK or nibabel image"),
        ({"t2": file_of(scans, "t2")}, "all as images"),
        ({"t2": sitk.ReadImage(file_of(scans, "t2"))}, "in one form"),
    ):
        with pytest.raises(InputError, match=cause):
            segmenter.segment(images | change)


@pytest.mark.parametrize("orientation", ["LAS", "PIR"])
@pytest.mark.parametrize(
    "reader", ["SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient"]
)
def test_probabilities_suit_the_models_reader(reader, orientation, shared_lab, scans, tmp_path):
    model = bundle_with(shared_lab, tmp_path / "model", lambda d: d.plans.update(image_reader_writer=reader))
    for suffix in SCANS:
        store_as(file_of(scans, suffix), orientation)
    out = tmp_path / "out"
    words = ["predict", model, scans / CASE, out, "--preset", "fast", "--probabilities", "--labels", "nnunet"]
    assert CliRunner().invoke(app, list(map(str, words))).exit_code == 0

    reader = recursive_find_reader_writer_by_name(reader)()
    labels = load_model(model).plans.get_label_manager(json.loads((out / "dataset.json").read_text()))
    as_read = reader.read_seg(str(out / f"{CASE}.nii.gz"))[0][0]
    painted = labels.convert_probabilities_to_segmentation(np.load(out / f"{CASE}.npz")["probabilities"])
    np.testing.assert_array_equal(painted, as_read)
    merge_files([str(out / f"{CASE}.npz")], str(tmp_path / "merged"), ".nii.gz", reader, labels)
    merged, ours = (nibabel.load(path) for path in (tmp_path / "merged.nii.gz", out / f"{CASE}.nii.gz"))
    np.testing.assert_array_equal(merged.dataobj, ours.dataobj)
    np.testing.assert_allclose(merged.affine, ours.affine, atol=1e-4)


def test_a_missing_sequence_needs_a_model_that_was_trained_for_it(segmenter, shared_lab, scans, tmp_path):
    model = bundle_with(
        shared_lab, tmp_path / "model", lambda d: d.facts.update({"0": FoldFacts(channel_dropout=0.4)})
    )
    lenient = Segmenter(model, preset="fast")
    edit(file_of(scans, "t1ce"), np.zeros_like)
    with_blank = lenient.segment(scans / CASE)
    file_of(scans, "t1ce").unlink()
    with pytest.raises(InputError, match=r"(?s)T1ce is missing.*channel_dropout"):
        segmenter.segment(scans / CASE)
    result = lenient.segment(scans / CASE)
    assert result.flags[0] == "T1ce is missing" and "enhancing tumour" in result.flags[-1]
    np.testing.assert_array_equal(result.mask, with_blank.mask)


def test_folds_that_disagree_are_flagged(shared_lab, scans, tmp_path):
    model = shutil.copytree(shared_lab.model(), tmp_path / "model")

    def flags_with(*biases):
        for fold, bias in enumerate(biases):
            checkpoint = torch.load(model / f"fold_{fold}" / "checkpoint_final.pth")
            checkpoint["network_weights"]["decoder.seg_layers.0.bias"][:] = bias
            torch.save(checkpoint, model / f"fold_{fold}" / "checkpoint_final.pth")
        return Segmenter(model, preset="fast").segment(scans / CASE).flags

    assert flags_with(50, 50) == ()
    assert flags_with(50, -50) == ("the folds disagree (Dice 0.00 between their masks)",)
