"""Bundles, ONNX files, and model files that must not be trusted."""

import json
import re
import shutil
import zipfile

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from nnunet_gmln.cli import info
from nnunet_gmln.cli.main import app
from nnunet_gmln.errors import InputError
from nnunet_gmln.prediction import Segmenter
from nnunet_gmln.results.loading import load_model
from tests.brats.support import CASE
from tests.lab import rewrite_checkpoint, rewrite_json
from tests.trainers.test_guards import swap_channels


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


def spoil(path, start, replacement):
    content = bytearray(path.read_bytes())
    content[start : start + len(replacement)] = replacement
    path.write_bytes(content)


def test_a_damaged_bundle_is_refused(model, tmp_path):
    export(model, bundle := tmp_path / "model.safetensors", "--fold", 0)
    content = bundle.read_bytes()
    damages = [(start, bytes([content[start] ^ 1])) for start in (len(content) // 2, len(content) - 1)]
    for start, replacement in [*damages, (content.index(b"T1ce"), b"T2ce"), (100, bytes(50))]:
        spoil(bundle, start, replacement)
        with pytest.raises(InputError, match="damaged"):
            load_model(bundle)
        bundle.write_bytes(content)

    with safe_open(bundle, "pt") as file:  # as earlier releases wrote it
        header = {key: value for key, value in file.metadata().items() if key != "sha256"}
    save_file(load_file(bundle), old := tmp_path / "old.safetensors", header)
    assert load_model(old).fingerprint == load_model(bundle).fingerprint
    spoil(old, len(content) // 2, bytes(4096))
    with pytest.raises(InputError, match="damaged"):
        load_model(old)


def test_a_checkpoint_with_a_zeroed_stretch_is_refused(model):
    spoil(final := model / "fold_1" / "checkpoint_final.pth", final.stat().st_size // 4, bytes(16))
    with pytest.raises(InputError, match=r"fold_1.* damaged"):
        load_model(model)


def test_a_model_is_what_its_folds_were_trained_as(model, caplog):
    expected = load_model(model).description.dataset_json
    rewrite_json(model / "dataset.json", swap_channels)  # as stock's trainer does when it starts another fold
    assert load_model(model).description.dataset_json == expected and "channels changed" in caplog.text
    rewrite_checkpoint(
        model / "fold_1" / "checkpoint_final.pth",
        lambda saved: swap_channels(saved["init_args"]["dataset_json"]),
    )
    with pytest.raises(InputError, match=r"Folds 0 and 1 .* different channels"):
        load_model(model)
    assert load_model(model, [0]).description.dataset_json == expected


def test_a_label_of_infinity(model):
    rewrite_json(model / "dataset.json", lambda described: described["labels"].update(odd=float("inf")))
    with pytest.raises(InputError, match="not a whole number"):
        load_model(model)


def test_the_best_checkpoint_of_an_unfinished_run_is_a_model(model):
    for final in model.glob("fold_*/checkpoint_final.pth"):
        final.unlink()
    best = model / "fold_1" / "checkpoint_best.pth"
    with pytest.raises(InputError, match=re.escape(str(best))):
        load_model(model)
    assert load_model(best).network("1") and not load_model(best).facts("1").dice


def test_a_model_that_skipped_many_steps_is_not_used_in_silence(lab, tmp_path, caplog):
    final = shutil.copytree(lab.model() / "fold_0", tmp_path / "fold_0") / "checkpoint_final.pth"
    assert not load_model(final).cautions

    def as_an_earlier_release_left_it(saved):
        del saved["nnunet_gmln"]["progress"]["steps"]
        saved["nnunet_gmln"]["progress"]["skipped_steps"] = 7

    rewrite_checkpoint(final, as_an_earlier_release_left_it)
    export(final, bundle := tmp_path / "model.safetensors")
    caplog.clear()
    (caution,) = load_model(bundle).cautions
    assert "skipped 7 of its 20" in caution and caution in caplog.text


def test_info_is_the_same_for_a_folder_a_checkpoint_and_a_bundle(model, tmp_path, capsys):
    learned = json.loads((model / "dataset.json").read_text())["nnunet_gmln"]["appearance"]
    export(model, bundle := tmp_path / "model.safetensors")
    assert load_model(bundle).description.dataset_json["nnunet_gmln"]["appearance"] == learned
    means = json.loads((model / "fold_1" / "validation" / "summary.json").read_text())["mean"]
    expected = ["1", "2", "4", "1", *(f"{mean['Dice']:.3f}".replace("nan", "-") for mean in means.values())]
    for path in (model, model / "fold_1" / "checkpoint_final.pth", bundle):
        info.command(path)
        lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
        assert {
            "channels T1, T1ce, T2, FLAIR",
            "missing channels refused",
            "network PlainConvUNet",
            "fold epochs training cases validation cases whole_tumor tumor_core enhancing_tumor",
            " ".join(expected),
        } <= set(lines)


@pytest.mark.parametrize("core", [b"core", b"_core"])
def test_stocks_checkpoints_open_under_either_numpy(model, core):
    final = model / "fold_0" / "checkpoint_final.pth"
    with zipfile.ZipFile(final) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (pickled,) = (name for name in members if name.endswith("data.pkl"))
    members[pickled], count = re.subn(rb"numpy\._?core", b"numpy." + core, members[pickled])
    with zipfile.ZipFile(final, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    assert count and load_model(final).description.provenance["epochs"] == {"0": 2}
