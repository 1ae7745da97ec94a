"""Bundles, ONNX files, and model files that must not be trusted."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from nnunet_gmln.cli.main import app
from nnunet_gmln.errors import InputError
from nnunet_gmln.prediction import Segmenter
from nnunet_gmln.results.loading import load_model
from tests.brats.support import CASE


def export(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)])


@pytest.mark.parametrize("trainer", ["nnUNetTrainerGMLN", "nnUNetTrainerStock"])
def test_a_bundle_predicts_as_its_folder_does(lab, trainer, scans, tmp_path):
    model, bundle = lab.model(trainer), tmp_path / "model.safetensors"
    assert export(model, bundle).exit_code == 0
    expected, actual = (
        Segmenter(m, preset="fast").segment(scans / CASE, probabilities=True) for m in (model, bundle)
    )
    assert (actual.probabilities == expected.probabilities).all() and (actual.mask == expected.mask).all()
    assert load_model(bundle, [1]).fingerprint == load_model(model / "fold_1").fingerprint
    assert CASE.encode() not in bundle.read_bytes()
    weights = sum(p.numel() for p in load_model(model).network("0").parameters())
    assert bundle.stat().st_size < 2 * 4 * weights * 1.05  # no weight is stored twice

    assert "--overwrite" in str(export(model, bundle).exception)
    bundle.write_bytes(bundle.read_bytes()[:-1000])
    with pytest.raises(InputError, match="cut short"):
        load_model(bundle)


def test_a_newer_bundle_asks_for_an_upgrade(tmp_path):
    save_file({}, tmp_path / "bundle", {"nnunet_gmln_bundle": "2"})
    with pytest.raises(InputError, match="Upgrade"):
        load_model(tmp_path / "bundle")


def test_onnx_is_checked_against_pytorch(lab, tmp_path):
    for package in ("onnxruntime", "onnxscript"):
        pytest.importorskip(package)
    result = export(lab.model(), tmp_path / "model.safetensors", "--onnx", "--fold", 1)
    assert result.exit_code == 0, result.exception
    assert float(result.output.split("by ")[-1].strip(".\n")) < 1e-4
    assert (tmp_path / "model_fold_1.onnx").is_file()


@pytest.fixture
def model(lab, tmp_path):
    return shutil.copytree(lab.model("nnUNetTrainerStock"), tmp_path / "model")


def test_a_checkpoint_cannot_run_code(model, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"network_weights": Trap()}, model / "fold_0" / "checkpoint_final.pth")
    with pytest.raises(InputError, match="could run code"):
        load_model(model)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("known", "foreign"),
    [
        ("torch.nn.LeakyReLU", "builtins.print"),
        ("torch.nn.LeakyReLU", "torch.nn.modules.module.torch.load"),
        ("resample_data_or_seg_to_shape", "deepcopy"),
    ],
)
def test_plans_cannot_run_code(model, known, foreign):
    plans = model / "plans.json"
    plans.write_text(plans.read_text().replace(json.dumps(known), json.dumps(foreign)))
    with pytest.raises(InputError, match="The plans name"):
        load_model(model)


def test_messages_for_what_is_not_a_finished_model(model):
    for path, folds, message in [
        (model, [4], "no finished fold 4"),
        (model.parent, None, "no plans.json"),
        (model / "x", None, "not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            load_model(path, folds)
    checkpoint = model / "fold_0" / "checkpoint_final.pth"
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    with pytest.raises(InputError, match="cut short"):
        load_model(model)
