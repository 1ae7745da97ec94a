"""Stands in for nnU-Net's commands, which take many seconds to start. It leaves the files that they leave."""

import argparse
import json
import os
import shutil
import sys
import time
import zipfile
from datetime import datetime
from pathlib import Path

from nnunet_gmln.plans_templates.plans_file import read_plans
from nnunet_gmln.results.basis import setup_of
from nnunet_gmln.results.fold import Fold
from nnunet_gmln.results.training_data import TrainingData

EPOCHS = 3


def _record(**event):
    with (Path(os.environ["FAKE_CONTROL"]) / "events").open("a") as events:
        events.write(json.dumps({"pid": os.getpid(), **event}) + "\n")


def _wait_while(flag):
    while (Path(os.environ["FAKE_CONTROL"]) / flag).exists():
        time.sleep(0.05)


def _dataset(root):
    return next(Path(os.environ[root]).iterdir())


def preprocess():
    raw = _dataset("nnUNet_raw")
    folder = Path(os.environ["nnUNet_preprocessed"], raw.name)
    plans = {"plans_name": "nnUNetPlans", "transpose_forward": [0, 1, 2]}
    plans["configurations"] = {"3d_fullres": {"data_identifier": "data"}}
    (folder / "nnUNetPlans.json").write_text(json.dumps(plans))
    shutil.copy(raw / "dataset.json", folder)
    shutil.rmtree(folder / "data", ignore_errors=True)
    for subfolder in ("data", "gt_segmentations"):
        (folder / subfolder).mkdir(exist_ok=True)
    for label in (raw / "labelsTr").iterdir():
        (folder / "data" / label.name.replace(".nii.gz", ".pkl")).touch()
        if not (folder / "gt_segmentations" / label.name).exists():  # as for a label of an earlier date
            shutil.copy(label, folder / "gt_segmentations")
    _record(command=sys.argv[0])
    _wait_while("hold_preprocessing")


def train():
    parser = argparse.ArgumentParser()
    for name in ("dataset", "configuration", "fold", "-tr", "-p", "-device"):
        parser.add_argument(name)
    for name in ("--npz", "--c"):
        parser.add_argument(name, action="store_true")
    given = parser.parse_args()
    run = f"{given.tr}__{given.p}__{given.configuration}"
    fold = Path(os.environ["nnUNet_results"], given.dataset, run, f"fold_{given.fold}")
    (fold / "validation").mkdir(parents=True, exist_ok=True)
    latest, final = fold / "checkpoint_latest.pth", fold / "checkpoint_final.pth"
    if given.c and final.exists():
        final.rename(latest)
    first = int(zipfile.ZipFile(latest).read("epoch")) if given.c and latest.exists() else 0
    data = TrainingData.named(given.dataset)
    split = json.loads((data.preprocessed / "splits_final.json").read_text())[int(given.fold)]
    if given.tr != "nnUNetTrainer":
        setup = setup_of(read_plans(data.preprocessed, given.p), given.configuration, data.dataset_json)
        Fold(fold).write_basis(data.basis(setup, split))
    if (Path(os.environ["FAKE_CONTROL"]) / f"fail_{given.tr}").exists():
        sys.exit("CUDA out of memory")

    for epoch in range(first, EPOCHS):
        with (fold / "training_log_2026_1_1_00_00_00.txt").open("a") as log:
            log.write(f"{datetime.now()}: Epoch {epoch} \n{datetime.now()}: Epoch time: 2.0 s \n")
        with zipfile.ZipFile(latest, "w") as checkpoint:
            checkpoint.writestr("epoch", str(epoch + 1))
        _record(
            trainer=given.tr, fold=int(given.fold), epoch=epoch, gpu=os.environ.get("CUDA_VISIBLE_DEVICES")
        )
        _wait_while("hold")
    latest.rename(final)
    cases = [{"prediction_file": f"{fold}/{case}.nii.gz"} for case in split["val"]]
    (fold / "validation" / "summary.json").write_text(json.dumps({"metric_per_case": cases}))
