"""The examples, through the commands that a user types and the real nnUNetv2_train."""

import csv
import os
from pathlib import Path

import pytest

from nnunet_gmln.errors import InputError
from nnunet_gmln.prediction import Segmenter
from nnunet_gmln.results.folder import RunFolder
from tests.brats.support import CASE
from tests.lab import DATASET

EXAMPLES = Path(__file__).parents[1] / "examples"
LOSS, NETWORK = (("--module", EXAMPLES / f"custom_{name}.py") for name in ("loss", "network"))


def test_each_is_under_forty_lines():
    assert [len(example[1].read_text().splitlines()) < 40 for example in (LOSS, NETWORK)] == [True, True]


def test_from_crossval_to_a_mask(scratch_lab, tmp_path):
    def command(*words):
        return scratch_lab.run("nnunet-gmln", *words, nnUNet_results=os.environ["nnUNet_results"])

    budget = ["--folds", 0, "--epochs", 1, "--set", "steps_per_epoch=2", "--set", "validation_steps=1"]
    contenders = ["--contenders", "tversky=TverskyTrainer,tinynet", "--set", "width=8"]
    command(
        "crossval", 7, *LOSS, *NETWORK, *contenders, *budget, "--patch-size", 16, 16, 16, "--device", "cpu"
    )
    results = tmp_path / "results" / DATASET
    tversky, tiny = RunFolder.all_in(results)
    assert tversky.fold(0).recipe()["parts"]["loss"] == "WithTversky"

    command("compare", 7, "--baseline", "tversky", "--no-postprocess")
    rows = {
        row["run"]: row
        for row in csv.DictReader((results / "comparison/summary.csv").read_text().splitlines())
    }
    assert {name: row["steps"] for name, row in rows.items()} == {"tversky": "2.0", "tinynet": "2.0"}
    assert int(rows["tinynet"]["parameters"]) < 20_000 and rows["tinynet"]["against"] == "tversky"

    scan = scratch_lab.download / CASE
    command("export", tversky.path, tmp_path / "tversky.safetensors")  # one of our networks needs no module
    assert Segmenter(tmp_path / "tversky.safetensors", preset="fast").segment(scan).mask.shape == (20, 28, 24)
    command("export", tiny.path, tmp_path / "tiny.safetensors", *NETWORK)
    with pytest.raises(InputError, match="--module"):
        Segmenter(tmp_path / "tiny.safetensors")
    command("predict", tmp_path / "tiny.safetensors", scan, tmp_path / "masks", *NETWORK)
    assert (tmp_path / "masks" / f"{CASE}.nii.gz").is_file()
