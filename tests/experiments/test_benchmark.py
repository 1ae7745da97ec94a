"""That the measuring commands run and report. How fast anything is, is no matter for a test."""

import json

import pytest
import torch
from typer.testing import CliRunner

from nnunet_gmln.cli.main import app
from nnunet_gmln.errors import InputError
from nnunet_gmln.experiments import gpu_check
from nnunet_gmln.experiments.benchmark.table import table_rows
from nnunet_gmln.experiments.demo import run_demo


def test_benchmark_writes_figures_with_the_machine(scratch_lab, tmp_path):
    options = ["--trainer", "nnUNetTrainerHMNet", "--patch-size", 16, 16, 16, "--cases", 0, "--device", "cpu"]
    result = CliRunner().invoke(
        app, list(map(str, ["benchmark", 7, *options, "--json", tmp_path / "figures.json"]))
    )
    assert result.exit_code == 0, result.exception
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert list(figures["results"]) == ["nnUNetTrainer", "nnUNetTrainerHMNet"]
    assert figures["results"]["nnUNetTrainerHMNet"]["parameters"] == pytest.approx(0.8e6, rel=0.05)
    assert all(value > 0 for contender in figures["results"].values() for value in contender.values())
    assert figures["machine"]["versions"]["torch"] and not (tmp_path / "results").exists()


def test_both_commands_are_compared_with_stocks_prediction():
    results = {
        "stock": {"stock_predict_case_seconds": 60},
        "ours": {"stock_predict_case_seconds": 20, "our_predict_case_seconds": 10},
    }
    assert [row[1:] for row in table_rows(results)] == [["60.00", "20.00 (3.0x)"], ["", "10.00 (6.0x)"]]


def test_the_gpu_check_notices_a_wrong_acceleration(monkeypatch):
    def sabotage(steps, **_):
        steps._criterion = lambda logits, target: 2 * steps._loss(logits, target)

    monkeypatch.setattr(gpu_check, "NETWORKS", {"HMNet": gpu_check.NETWORKS["HMNet"]})
    monkeypatch.setattr(gpu_check.Steps, "compile", sabotage)
    plain, wrong = gpu_check.check(torch.device("cpu"), (16, 16, 16), ["compile"])
    assert plain.problem is None and "off by" in wrong.problem


def test_the_demo_keeps_out_of_a_folder_in_use(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="not empty"):
        run_demo(tmp_path, print)
