"""The shared dataset behind the `lab` fixture."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
from filelock import FileLock

from nnunet_gmln import trainers, workspace
from nnunet_gmln.brats.phantoms import write_phantoms
from nnunet_gmln.diagnostics.commands import run
from nnunet_gmln.plans_templates.derive import derive_plans
from nnunet_gmln.plans_templates.plans_file import read_plans, write_plans
from nnunet_gmln.results.checkpoints import read_checkpoint
from nnunet_gmln.results.folder import RunFolder

DATASET = "Dataset007_BraTS"
CPU = torch.device("cpu")
SHORT = {"epochs": 2, "steps_per_epoch": 2, "validation_steps": 1, "seed": 0}


def rewrite_json(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    path.write_text(json.dumps(content))


def rewrite_checkpoint(path, change):
    content = read_checkpoint(path, mapped=False)
    change(content)
    torch.save(content, path)


@dataclass(frozen=True)
class Lab:
    root: Path

    @classmethod
    def create(cls, root):
        """Test processes that run side by side make it once."""
        lab = cls(root)
        with FileLock(f"{root}.lock"):
            if not (lab.preprocessed / "short.json").exists():
                for folder in lab.environment.values():
                    Path(folder).mkdir(parents=True)
                write_phantoms(lab.download, 5, shape=(24, 28, 20))
                lab.run("nnunet-gmln", "import", lab.download, "--dataset-id", 7)
                lab.run("nnUNetv2_plan_and_preprocess", "-d", 7, "-c", "3d_fullres", "-np", 1, "-npfp", 1)
                write_plans(lab.preprocessed, lab.plans(name="short", steps_per_epoch=10))
        return lab

    @property
    def environment(self):
        return workspace.environment_for(self.root)

    @property
    def download(self):
        return self.root / "download"

    @property
    def images(self):
        return self.root / "nnUNet_raw" / DATASET / "imagesTr"

    @property
    def preprocessed(self):
        return self.root / "nnUNet_preprocessed" / DATASET

    @property
    def dataset_json(self):
        return json.loads((self.preprocessed / "dataset.json").read_text())

    def run(self, *command, **environment):
        return run(*command, environment=self.environment | environment)

    def plans(self, template="unet", name=None, patch_size=(16, 16, 16), **settings):
        source = read_plans(self.preprocessed, "nnUNetPlans")
        return derive_plans(source, template, name=name, settings=SHORT | settings, patch_size=patch_size)

    def trainer(self, trainer="nnUNetTrainerHMNet", plans=None, fold=0, dataset_json=None):
        trainer = getattr(trainers, trainer) if isinstance(trainer, str) else trainer
        return trainer(plans or self.plans(), "3d_fullres", fold, dataset_json or self.dataset_json, CPU)

    def model(self, trainer="nnUNetTrainerGMLN"):
        """The results folder of folds 0 and 1, validated with probabilities."""
        folder = RunFolder.of(self.root / "nnUNet_results" / DATASET, trainer, "short", "3d_fullres")
        with FileLock(self.root / f"{trainer}.lock"), patch.dict(os.environ, self.environment):
            for fold in (0, 1):
                if folder.fold(fold).validated_files() is None:
                    plans = read_plans(self.preprocessed, "short")
                    plans["nnunet_gmln"]["training"]["seed"] = fold
                    run = self.trainer(trainer, plans, fold)
                    run.run_training()
                    run.perform_actual_validation(True)
        return folder.path
