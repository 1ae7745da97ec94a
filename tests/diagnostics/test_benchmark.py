"""That the measuring commands run and report. How fast anything is, is no matter for a test."""

import json
import os

import pytest
import torch
from typer.testing import CliRunner

from nnunet_gmln.cli.main import app
from nnunet_gmln.diagnostics import demo, trial_table
from nnunet_gmln.diagnostics.benchmark import prediction
from nnunet_gmln.diagnostics.benchmark.table import table_rows
from nnunet_gmln.diagnostics.demo import run_demo
from nnunet_gmln.errors import InputError
from nnunet_gmln.prediction.rounding import FP32_TAKES_OVER
from nnunet_gmln.results.folder import RunFolder


def test_benchmark_writes_figures_with_the_machine(scratch_lab, tmp_path, monkeypatch):
    monkeypatch.setenv("NNUNET_GMLN_ACCELERATE", "none")
    options = ["--trainer", "nnUNetTrainerHMNet", "--patch-size", 16, 16, 16, "--cases", 0, "--device", "cpu"]
    result = CliRunner().invoke(
        app, list(map(str, ["benchmark", 7, *options, "--json", tmp_path / "figures.json"]))
    )
    assert result.exit_code == 0, result.exception
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert list(figures["results"]) == ["nnUNetTrainer", "nnUNetTrainerHMNet"]
    assert figures["results"]["nnUNetTrainerHMNet"]["parameters"] == pytest.approx(0.8e6, rel=0.05)
    assert (
        "- nnUNetTrainerHMNet: Training runs as fp32: " in result.output and "| step (ms) " in result.output
    )
    assert [len(contender.pop("paths")) for contender in figures["results"].values()] == [0, 2]
    assert all(value > 0 for contender in figures["results"].values() for value in contender.values())
    assert figures["machine"]["versions"]["torch"] and not (tmp_path / "results").exists()


def test_only_masks_count_as_predicted_cases(tmp_path, monkeypatch):
    def run(*command, environment):
        command[-1].mkdir()
        for name, seconds in {
            "a.nii.gz": 10,
            "b.nii.gz": 16,
            "colours_slicer.ctbl": 17,
            "plans.json": 1,
        }.items():
            (command[-1] / name).touch()
            os.utime(command[-1] / name, (seconds, seconds))
        return FP32_TAKES_OVER if command[0] == "nnunet-gmln" else ""

    folder = RunFolder.of(tmp_path, "nnUNetTrainerHMNet", "nnUNetPlans", "3d_fullres")
    folder.fold("all").path.mkdir(parents=True)
    (folder.path / "dataset.json").write_text('{"file_ending": ".nii.gz"}')
    monkeypatch.setattr(prediction, "run", run)
    figures, remarks = prediction.time_prediction(
        folder, tmp_path, device="cpu", folds=1, mirroring=False, ours_too=True, environment={}
    )
    assert figures["stock_predict_case_seconds"] == figures["our_predict_case_seconds"] == 6
    assert len(remarks) == 1 and "used fp32 too" in remarks[0]


def test_both_commands_are_compared_with_stocks_prediction():
    results = {
        "stock": {"stock_predict_case_seconds": 60},
        "ours": {"stock_predict_case_seconds": 20, "our_predict_case_seconds": 10},
    }
    assert [row[1:] for row in table_rows(results)] == [["60.00", "20.00 (3.0x)"], ["", "10.00 (6.0x)"]]


def test_check_gpu_shows_the_trial_and_fails_for_a_wrong_path(monkeypatch):
    class WrongInHalfPrecision(torch.nn.Conv3d):
        def forward(self, x):
            y = super().forward(x)
            return y if y.dtype == torch.float32 else 2 * y

    monkeypatch.setattr(trial_table, "NETWORKS", {"HMNet": lambda *sizes: WrongInHalfPrecision(*sizes, 1)})
    result = CliRunner().invoke(app, "check-gpu --patch-size 8 8 8 --only bf16 --device cpu")
    rows = [" ".join(line.split()) for line in result.stdout.splitlines() if "HMNet" in line]
    assert result.exit_code == 1 and len(rows) == 4
    assert rows[0].startswith("HMNet training fp32 agrees, chosen") and "is off by" in rows[1]
    assert rows[3].startswith("HMNet prediction bf16 the output is off by")


def test_the_demo_keeps_out_of_a_folder_in_use(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="not empty"):
        run_demo(tmp_path, print)


def test_the_demo_on_the_smallest_budget(tmp_path, monkeypatch):
    budget = (
        "--contenders",
        "hmnet",
        "--folds",
        0,
        "--epochs",
        1,
        "--set",
        "steps_per_epoch=1",
        "--set",
        "validation_steps=1",
    )
    monkeypatch.setattr(demo, "_BUDGET", budget)
    monkeypatch.setattr(demo, "_TRAINING_CASES", 5)
    run_demo(tmp_path, print)
    assert len(list(tmp_path.glob("masks_HMNet/*.nii.gz"))) == 3
    assert "hmnet" in (tmp_path / "comparison" / "report.html").read_text("utf-8")
