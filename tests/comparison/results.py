"""Results folders as nnU-Net leaves them, with masks that a test chooses."""

import json
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_gmln import workspace
from nnunet_gmln.brats.editions import get_edition
from nnunet_gmln.brats.record import describe_dataset
from nnunet_gmln.plans_templates.recipe import Recipe
from nnunet_gmln.results.basis import Basis, label_digest, setup_of
from nnunet_gmln.results.fold import Fold
from nnunet_gmln.results.folder import RunFolder

DATASET = "Dataset004_Made"
STOCK, GMLN, HMNET = "nnUNetTrainer", "nnUNetTrainerGMLN", "nnUNetTrainerHMNet"
CONTROL, MUON = "nnUNetTrainerFastUNet_Muon", {"optimizer": "muon", "learning_rate": 0.002}
ORGANS = {
    "channel_names": {"0": "CT"},
    "labels": {"background": 0, "=liver & <b>": 1, "cyst_$1$": 2, "ignore": 3},
    "file_ending": ".nii.gz",
}


def tumour(index):
    """Nested boxes in nnU-Net's labels."""
    labels = np.zeros((12, 16, 20), np.uint8)
    labels[1:9, 2:12, 2 : 10 + index % 4] = 2
    labels[2:8, 3:10, 3:9] = 1
    labels[3:7, 4:9, 4:8] = 3
    return labels


def shifted(labels, _=None, by=1):
    return np.roll(labels, by, axis=1)


class Results:
    def __init__(
        self, root, monkeypatch, *, cases=15, edition="2021", truth=tumour, spacing=(2, 2, 2), described=None
    ):
        for name, folder in workspace.environment_for(root).items():
            monkeypatch.setenv(name, folder)
        self.raw, self.preprocessed, self.folder = (Path(root, name, DATASET) for name in workspace.FOLDERS)
        self.truth, self.spacing = truth, spacing
        self.cases = [f"case_{index:02d}" for index in range(cases)]
        self.described = described or describe_dataset(
            get_edition(edition), cases, skull_stripped=True, patients={}
        )
        self.ending = self.described["file_ending"]
        for index, case in enumerate(self.cases):
            self.write(self.preprocessed / "gt_segmentations" / (case + self.ending), truth(index))

    def write(self, path, voxels):
        path.parent.mkdir(parents=True, exist_ok=True)
        image = sitk.GetImageFromArray(voxels)
        image.SetSpacing(self.spacing)
        sitk.WriteImage(image, path)

    def add(
        self,
        trainer,
        predict=None,
        *,
        folds=range(5),
        epochs=1000,
        plans="nnUNetPlans",
        shift=0,
        soft=None,
        recipe=None,
        seed=None,
    ):
        """`predict` and `soft` take a case's labels and index, and give its mask and its probabilities."""
        run = self.folder / f"{trainer}__{plans}__3d_fullres"
        run.mkdir(parents=True)
        configuration = {
            "batch_size": 2,
            "patch_size": [16] * 3,
            "spacing": self.spacing[::-1],
            "data_identifier": "x",
        }
        content = {"plans_name": plans, "image_reader_writer": "SimpleITKIOWithReorient"}
        (run / "plans.json").write_text(
            json.dumps(content | {"configurations": {"3d_fullres": configuration}})
        )
        (run / "dataset.json").write_text(json.dumps(self.described))
        for fold in folds:
            validation, files = run / f"fold_{fold}" / "validation", []
            for index in range((fold + shift) % 5, len(self.cases), 5):
                labels, path = self.truth(index), validation / (self.cases[index] + self.ending)
                self.write(path, predict(labels, index) if predict else labels)
                if soft:
                    np.savez(validation / self.cases[index], probabilities=soft(labels, index))
                files.append({"prediction_file": str(path)})
            (validation / "summary.json").write_text(json.dumps({"metric_per_case": files}))
            debug = {"num_epochs": str(epochs), "num_iterations_per_epoch": "250", "device": "cpu"}
            validation.with_name("debug.json").write_text(json.dumps(debug))
            if recipe is not None:
                settings = Recipe(epochs=epochs, seed=seed).updated(recipe).model_dump()
                parts = {"network": {GMLN: "GMLN", HMNET: "HMNet"}.get(trainer, "PlainConvUNet")}
                Fold(validation.parent).write_recipe({"settings": settings, "parts": parts})
        return run

    def record_basis(self, run, fold, **changes):
        """As if the fold had been trained on today's data, but for the changes."""
        folder = RunFolder(run)
        split = {"val": self.cases[fold::5], "train": sorted(set(self.cases) - set(self.cases[fold::5]))}
        setup = setup_of(folder.plans, "3d_fullres", folder.dataset_json)
        digests = (
            {case: label_digest(self.preprocessed / "gt_segmentations" / f"{case}.nii.gz") for case in cases}
            for cases in (changes.pop("train", split["train"]), split["val"])
        )
        folder.fold(fold).write_basis(Basis(setup | changes, *digests))
