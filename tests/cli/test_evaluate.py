import csv
import re
import shutil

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


def test_a_bad_case_is_named_and_the_others_are_scored(pair, tmp_path):
    for name in ("cut", "good", "missing"):
        shutil.copy(pair[0], pair[0].with_name(f"{name}.nii.gz"))
    pair[0].unlink()
    save(tmp_path / "out/good.nii.gz", np.zeros((20, 20, 20), np.uint8))
    (tmp_path / "out/cut.nii.gz").write_bytes(pair[1].read_bytes()[:-9])
    table = tmp_path / "scores.csv"
    result = run_without_torch(
        "evaluate", pair[0].parent, tmp_path / "out", "--edition", "2021", "--csv", table
    )
    assert result.returncode == 1 and "cases: 1" in result.stdout and "2 of 3 cases" in result.stderr
    rows = {row["case"]: row for row in csv.DictReader(table.read_text().splitlines())}
    assert rows["good"]["dice"] and not rows["cut"]["dice"]
    assert "cut short" in rows["cut"]["problem"] and "no prediction" in rows["missing"]["problem"]
