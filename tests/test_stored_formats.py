"""What the first release stored still opens, resumes and gives the same masks. That release's code writes it."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from nnunet_gmln import trainers, workspace
from nnunet_gmln.cli.main import app
from nnunet_gmln.comparison.compare import Choices, Comparison
from nnunet_gmln.plans_templates.plans_file import read_plans
from nnunet_gmln.plans_templates.recipe import Recipe
from nnunet_gmln.prediction import Segmenter
from nnunet_gmln.results.folder import RunFolder
from nnunet_gmln.results.loading import load_model
from tests.brats.support import CASE, edit, voxels_of
from tests.lab import DATASET, Lab
from tests.trainers.test_runs import trained

RELEASE = "d1a9344"

WRITE = """
import shutil, sys
from pathlib import Path
import nnunet_gmln, numpy as np
from nnunet_gmln.plans_templates.derive import write_plans
from nnunet_gmln.prediction import Segmenter
from nnunet_gmln.prediction.bundle import write_bundle
from nnunet_gmln.prediction.loading import load_model
from tests.lab import Lab

if __name__ == "__main__":
    assert Path(nnunet_gmln.__file__).is_relative_to(Path.cwd())
    root = Path(sys.argv[1])
    lab = Lab.create(root)
    for network, settings in (("GMLN", {}), ("HMNet", {"optimizer": "sgd"})):
        plans = lab.plans(network.lower(), name=network, steps_per_epoch=3, **settings)
        write_plans(lab.preprocessed, plans)
        run = lab.trainer(f"nnUNetTrainer{network}", plans)
        run.seconds_between_saves, step = 0, run.train_step

        def keep_what_a_kill_would_leave(batch):
            if run._steps_since_start == 4:
                run._background.wait()
                shutil.copytree(root / "nnUNet_results", root / f"killed_{network}")
            return step(batch)

        run.train_step = keep_what_a_kill_would_leave
        run.run_training()
        if network == "GMLN":
            run.perform_actual_validation()
        write_bundle(load_model(run.output_folder_base), root / f"{network}.safetensors")
        result = Segmenter(run.output_folder_base).segment(lab.download / sys.argv[2], probabilities=True)
        result.save(root / f"{network}.nii.gz")
        np.save(root / f"{network}.npy", result.probabilities)
    from nnunet_gmln.cli.main import app
    app(["predict", str(root / "HMNet.safetensors"), str(lab.download), str(root / "masks"), *sys.argv[3:]])
"""
OPTIONS = ["--preset", "fast", "--probabilities"]


def check_output_folder(lab, masks):
    def rerun(*options):
        words = ["predict", lab.root / "HMNet.safetensors", lab.download, masks, *options]
        return CliRunner().invoke(app, list(map(str, words)))

    edited, cut = masks / "BraTS2021_00001.nii.gz", masks / "BraTS2021_00002.nii.gz"
    edit(edited, lambda voxels: np.where(voxels == 0, 2, 0).astype(np.uint8))
    cut.write_bytes(cut.read_bytes()[:50])
    by_hand = edited.read_bytes()
    assert "Predicted 1, already done 4, failed 0" in rerun(*OPTIONS[:2]).output
    assert edited.read_bytes() == by_hand and len((masks / "volumes.csv").read_text().splitlines()) == 6
    assert "Predicted 4, already done 0, failed 1" in rerun(*OPTIONS).output
    assert not (masks / "dataset.json").exists() and len(list(masks.glob("nnunet/*.npz"))) == 4
    assert edited.read_bytes() == by_hand


def test_everything_that_the_first_release_stored(tmp_path, monkeypatch):
    source, root = tmp_path / "source", tmp_path / "stored"
    archive = ["git", "archive", "-o", tmp_path / "release.tar", RELEASE]
    try:
        subprocess.run(archive, cwd=Path(__file__).parents[1], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs the git history")
    with tarfile.open(tmp_path / "release.tar") as files:
        files.extractall(source, filter="data")
    root.mkdir()
    for name, folder in workspace.environment_for(root).items():
        monkeypatch.setenv(name, folder)
    (source / "write.py").write_text(WRITE)
    environment = os.environ | {"PYTHONPATH": str(source)}
    subprocess.run(
        [sys.executable, "write.py", root, CASE, *OPTIONS], cwd=source, env=environment, check=True
    )

    lab = Lab(root)
    check_output_folder(lab, root / "masks")
    assert [row.name for row in Comparison(7, Choices(postprocess=False)).findings().rows] == ["gmln"]
    for network in ("GMLN", "HMNet"):
        finished = RunFolder.of(
            root / "nnUNet_results" / DATASET, f"nnUNetTrainer{network}", network, "3d_fullres"
        )
        for model in (finished.path, root / f"{network}.safetensors"):
            result = Segmenter(model).segment(lab.download / CASE, probabilities=True)
            result.save(tmp_path / "mask.nii.gz")
            as_stored = np.load(root / f"{network}.npy")[
                ..., ::-1, ::-1
            ]  # They lay in RAS, and the files in LPS.
            np.testing.assert_allclose(result.probabilities, as_stored, atol=1e-4)
            assert (voxels_of(tmp_path / "mask.nii.gz") != voxels_of(root / f"{network}.nii.gz")).sum() <= 1

        monkeypatch.setenv("nnUNet_results", str(root / f"killed_{network}"))
        plans = read_plans(lab.preprocessed, network)
        run = trained(lab.trainer(getattr(trainers, f"nnUNetTrainer{network}"), plans), resume=True)
        assert run._steps_since_start == 2
        saved = json.loads(Path(run.output_folder, "recipe.json").read_text())["settings"]
        started_with = finished.fold(0).recipe()["settings"]  # whose rate SGD keeps
        assert saved == Recipe().model_dump(include=set(saved)) | started_with
        expected = load_model(finished.path).folds["0"]
        head = "decoder.seg_layers.0.weight"
        torch.testing.assert_close(run.network.state_dict()[head], expected[head], atol=1e-5, rtol=0)
        last_losses = torch.load(finished.fold(0).final_checkpoint)["logging"]["train_losses"]
        assert run.logger.get_value("train_losses", None) == pytest.approx(last_losses, abs=1e-4)

        # The next fold takes the run's recipe, as does a fold whose recipe.json was lost in nnU-Net's zip export.
        Path(run.output_folder, "recipe.json").unlink()
        again = lab.trainer(f"nnUNetTrainer{network}", read_plans(lab.preprocessed, network))
        again.load_checkpoint(str(Path(run.output_folder, "checkpoint_final.pth")))
        following = lab.trainer(f"nnUNetTrainer{network}", read_plans(lab.preprocessed, network), fold=1)
        assert trained(following).recipe == again.recipe and again.recipe.schedule == "poly"
        assert len(following.network.decoder.seg_layers) == 1
