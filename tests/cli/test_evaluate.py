import csv
import re

import numpy as np
import pytest

from tests.brats.support import run_without_torch, save


@pytest.fixture
def pair(tmp_path):
    reference = np.zeros((20, 20, 20), np.uint8)
    reference[4:12, 4:12, 4:12] = 2
    name = '=sum(1,"é").nii.gz'
    return save(tmp_path / "reference" / name, reference), save(tmp_path / name, np.roll(reference, 2, 0))


def test_summary_and_csv(pair, tmp_path):
    result = run_without_torch("evaluate", *pair, "--edition", "2023-gli", "--csv", tmp_path / "scores.csv")
    assert result.returncode == 0, result.stderr
    assert "Protocol: brats2023 (GLI)" in result.stdout
    assert re.search(r"dice +median +0.7500 +1.0000 +1.0000", result.stdout)
    assert re.search(r"empty references +count +0 +1 +1", result.stdout)
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text("utf-8").splitlines()))
    assert [row["region"] for row in rows] == ["WT", "TC", "ET"]
    expected = {
        "case": '\'=sum(1,"é")',
        "dice": "0.75",
        "lesion_hd95": "2.0",
        "nsd_10": "",
        "protocol": "brats2023",
    }
    assert {column: rows[0][column] for column in expected} == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "Give --edition"),
        (("--relabel", "1>3"), "old:new"),
        (("--csv", "mask.nii.gz"), "name of the table"),
    ],
)
def test_bad_input_gives_a_message(pair, options, cause):
    result = run_without_torch("evaluate", *pair, *options)
    assert result.returncode == 1
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
