"""What we assume of nnU-Net, and its own commands on our models. An upgrade that breaks either fails here."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from typer.testing import CliRunner

import _nnunet_gmln_hook
from nnunet_gmln.cli.main import app
from nnunet_gmln.diagnostics.doctor import examine
from nnunet_gmln.results import logs
from nnunet_gmln.results.checkpoints import read_checkpoint
from nnunet_gmln.results.fold import Fold
from nnunet_gmln.results.folder import RunFolder
from nnunet_gmln.trainers.named import TRAINERS
from tests.lab import DATASET

ROOT = Path(__file__).parents[1]


def test_signatures_are_stocks():
    for trainer in TRAINERS.values():
        for method in ("__init__", "build_network_architecture"):
            ours, stock = (
                list(inspect.signature(getattr(t, method)).parameters) for t in (trainer, nnUNetTrainer)
            )
            assert ours == stock


def test_our_defaults_for_stocks_recipe_are_stocks(scratch_lab):
    plans = scratch_lab.plans() | {"continue_training": False}
    stock = scratch_lab.trainer(nnUNetTrainer, plans)
    stock.initialize()
    recipe = TRAINERS["nnUNetTrainerFastUNet"].default_recipe
    assert (stock.num_epochs, stock.num_iterations_per_epoch, stock.num_val_iterations_per_epoch) == (
        recipe.epochs,
        recipe.steps_per_epoch,
        recipe.validation_steps,
    )
    control = scratch_lab.trainer("nnUNetTrainerFastUNet")
    control.initialize()
    for key in ("lr", "momentum", "nesterov", "weight_decay", "dampening"):
        assert control.optimizer.defaults[key] == stock.optimizer.defaults[key]
    assert repr(control.loss) == repr(stock.loss) and vars(control.loss.loss.dc) == vars(stock.loss.loss.dc)
    assert control.loss.weight_factors == pytest.approx(stock.loss.weight_factors)


def test_the_hook_answers_for_our_names_alone():
    assert all(name.startswith(_nnunet_gmln_hook.TRAINER_PREFIXES) for name in TRAINERS)
    assert recursive_find_trainer_class_by_name("nnUNetTrainer") is nnUNetTrainer
    assert recursive_find_trainer_class_by_name("nnUNetTrainerHMNet_20epochs").epochs_in_name == 20
    with pytest.raises(RuntimeError, match="Could not find"):
        recursive_find_trainer_class_by_name("nnUNetTrainerHMNet_typo")


def test_the_fallback_folder_works_without_the_hook(lab):
    find = (
        "import sys; assert '_nnunet_gmln_hook' not in sys.modules;"
        "from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find;"
        "print(find('nnUNetTrainerGMLN_5epochs'))"
    )
    output = lab.run(
        sys.executable,
        "-S",
        "-c",
        find,
        PYTHONPATH=os.pathsep.join([str(ROOT), sysconfig.get_path("purelib")]),
        nnUNet_extTrainer=str(ROOT / "nnunet_gmln" / "ext_trainer"),
    )
    assert "nnunet_gmln.trainers.nnUNetTrainerGMLN_5epochs" in output


def test_doctor_names_the_fix(lab, monkeypatch):
    monkeypatch.delenv("nnUNet_results")
    assert {finding.subject: finding.fix for finding in examine() if finding.fix} == {
        "nnUNet_results": "export nnUNet_results=/path/to/nnUNet_results"
    }


def test_version():
    assert CliRunner().invoke(app, "--version").output == f"nnunet-gmln {version('nnunet-gmln')}\n"


def test_help_does_not_import_torch():
    check = "import sys, nnunet_gmln.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


@pytest.mark.parametrize("trainer", ["nnUNetTrainerStock", "nnUNetTrainerGMLN"])
def test_the_wording_of_the_logs(lab, trainer):
    fold = RunFolder(lab.model(trainer)).fold(0)
    curves, at = read_checkpoint(fold.final_checkpoint)["logging"], logs.position(fold)
    assert at.epochs_done == 2 and at.epoch_seconds > 0
    assert (at.loss, at.dice) == pytest.approx(
        (curves["train_losses"][-1], curves["mean_fg_dice"][-1]), abs=1e-3
    )
    assert logs.training_cases(fold) == 4 and not logs.validates_on_training_cases(fold)
    assert re.search(r"^[\d-]+ [\d:.]+: predicting ", fold.logs()[-1], re.M)
    assert "of training left" in fold.logs()[-1]


def test_the_wording_of_stocks_warning_about_a_leak(scratch_lab, tmp_path):
    trainer = scratch_lab.trainer(nnUNetTrainer, scratch_lab.plans() | {"continue_training": False})
    (tmp_path / "splits_final.json").write_text('[{"train": ["a", "b"], "val": ["a"]}]')
    trainer.preprocessed_dataset_folder_base = str(tmp_path)
    trainer.do_split()
    assert logs.validates_on_training_cases(Fold(Path(trainer.output_folder)))


def test_our_checkpoints_have_stocks_keys(lab):
    ours, stock = (
        read_checkpoint(lab.model(name) / "fold_0" / "checkpoint_final.pth")
        for name in ("nnUNetTrainerGMLN", "nnUNetTrainerStock")
    )
    assert ours.keys() - stock.keys() == {"nnunet_gmln"} and stock.keys() <= ours.keys()
    assert ours["current_epoch"] == stock["current_epoch"] == 2
    assert ours["logging"].keys() == stock["logging"].keys()


def test_find_best_configuration_with_ensembling(lab, tmp_path):
    shared = [lab.model(name) for name in ("nnUNetTrainerGMLN", "nnUNetTrainerStock")]
    models = [
        shutil.copytree(model, tmp_path / DATASET / model.name) for model in shared
    ]  # it writes into them
    trainers = [model.name.split("__")[0] for model in models]
    lab.run(
        "nnUNetv2_find_best_configuration",
        7,
        "-c",
        "3d_fullres",
        "-p",
        "short",
        "-tr",
        *trainers,
        "-f",
        0,
        1,
        "-np",
        1,
        nnUNet_results=str(tmp_path),
    )
    results = json.loads((models[0].parent / "inference_information.json").read_text())["all_results"]
    assert len(results) == 3 and {model.name for model in models} < results.keys()


def test_zip_export_and_install(lab, tmp_path, monkeypatch):
    from nnunetv2.model_sharing.model_export import export_pretrained_model
    from nnunetv2.model_sharing.model_import import install_model_from_zip_file

    from nnunet_gmln.results.loading import load_model

    model, archive = lab.model(), str(tmp_path / "model.zip")
    export_pretrained_model(7, archive, ("3d_fullres",), "nnUNetTrainerGMLN", "short", (0, 1))
    monkeypatch.setenv("nnUNet_results", str(tmp_path))
    install_model_from_zip_file(archive)
    assert load_model(tmp_path / DATASET / model.name).fingerprint == load_model(model).fingerprint
