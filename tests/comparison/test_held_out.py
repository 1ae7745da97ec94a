"""`compare REFERENCE NAME=FOLDER ...`"""

import csv
import re
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from nnunet_gmln.cli.main import app
from nnunet_gmln.comparison.choices import Choices
from nnunet_gmln.comparison.held_out import FolderComparison
from nnunet_gmln.comparison.report import documents
from nnunet_gmln.comparison.report.files import FIGURES
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.folders import evaluate
from tests.brats.support import run_without_torch, save
from tests.comparison.results import shifted, tumour

CASES = [f"BraTS-MET-{index // 2:05d}-{index % 2:03d}" for index in range(20)]


@pytest.fixture
def masks(tmp_path, monkeypatch):
    """Writes a folder of masks. The references are in `download`, and each patient has two scans."""
    monkeypatch.chdir(tmp_path)

    def write(folder, predict=lambda labels, _: labels, name="{case}.nii.gz"):
        for index, case in enumerate(CASES):
            save(tmp_path / folder / name.format(case=case), predict(tumour(index), index))
        return tmp_path / folder

    write("download", name="{case}/{case}-seg.nii.gz")
    return write


def findings_of(reference, *folders, **choices):
    named = [(folder.name, folder) for folder in folders]
    return FolderComparison(reference, named, Choices(**choices)).findings()


def refusal(*words):
    ran = CliRunner().invoke(app, ["compare", *words])
    assert isinstance(ran.exception, InputError), ran.output
    return str(ran.exception)


def test_the_command_gives_the_table_first_and_every_file(masks, tmp_path):
    masks("a"), masks("b", lambda labels, index: shifted(labels, by=1 + index % 2)), masks("b again", shifted)
    save(tmp_path / f"download/{CASES[3]}/{CASES[3]}-t1c.nii.gz", np.float32(tumour(3) + 1))
    (tmp_path / "comparison" / FIGURES).mkdir(parents=True)
    for name in ("cost-1-parameters.pdf", "mine.pdf"):
        (tmp_path / "comparison" / FIGURES / name).touch()
    folders = ("U-Net=a", "Ours & <b>=b", "Ours & <b>=b again")
    ran = run_without_torch(
        "compare", "download", *folders, "--example", CASES[3].lower(), "--protocol", "legacy"
    )
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.startswith("Dice and HD95, as mean ± standard deviation")
    # A region that is n voxels long loses 1 / n or 1.5 / n, each in half of the cases.
    assert re.search(r"Ours & <b> +87.5 ± 2.6 +82.1 ± 3.7 +75.0 ± 5.1 ", ran.stdout)
    assert re.search(r"Ours & <b> +U-Net +-18.45 .* worse", ran.stdout)
    assert (
        "20 cases of 10 patients from download, with voxels of 1x1x1 mm" in ran.stdout
        and "cannot be split" in ran.stdout
    )

    text = {path.name: path.read_text("utf-8") for path in (tmp_path / "comparison").glob("*.*")}
    assert (
        r"Ours \& \textless{}b\textgreater{} & 87.5 $\pm$ 2.6" in text["tables.tex"].split(r"\end{table}")[0]
    )
    assert "87.5 ± 2.6" in text["report.html"].split("</table>")[0] and "& <b>" not in text["report.html"]
    assert f"{CASES[3]}, T1ce" in text["report.html"] and "Best case" not in text["report.html"]
    assert [line["verdict"] for line in csv.DictReader(text["summary.csv"].splitlines())][4:] == [
        "worse",
        "",
        "",
        "",
    ]
    assert len(text["cases.csv"].splitlines()) == 1 + 3 * 20 * 3
    figures = {
        path.name.split("-")[0]: path.read_bytes()[:4]
        for path in (tmp_path / "comparison" / FIGURES).iterdir()
    }
    assert figures == {"differences": b"%PDF", "cases": b"%PDF", "example": b"%PDF", "mine.pdf": b""}


@pytest.mark.parametrize("protocol", ["brats2023", "brats2026"])
def test_the_scores_are_those_of_evaluate(masks, tmp_path, protocol):
    folder = masks("a", shifted, name="net_{case}_pred.nii")
    (row,) = findings_of(tmp_path / "download", folder, protocol=protocol).rows
    np.testing.assert_equal(
        row.repeats[0].scores, evaluate(tmp_path / "download", folder, protocol=protocol).scores
    )


def test_an_invented_region_counts_where_the_protocol_gives_the_right_answer_no_value(masks, tmp_path):
    reference = masks("plain", lambda labels, _: np.where(labels == 3, 1, labels))
    inventive = masks("b", lambda labels, index: labels if index < 4 else np.where(labels == 3, 1, labels))
    findings = findings_of(reference, reference, inventive, protocol="brats2026", metric="dice")
    mean, _, _, enhancing, cavity = findings.row("b").differences
    assert (enhancing.mean, enhancing.patients, cavity.patients) == (-100, 2, 0)
    assert mean.mean == pytest.approx(-100 / 3 * 2 / 10)
    assert "nan" not in documents.markdown(findings).lower().split()


def test_a_missing_mask_is_an_error_unless_a_subset_is_meant(masks, tmp_path):
    masks("a")
    (masks("b", shifted) / f"{CASES[0]}.nii.gz").rename("b/other.nii.gz")
    assert f"{CASES[0]}: it has no prediction in b" in refusal("download", "a", "b")
    assert "Cases that could not be scored: 1" in (tmp_path / "comparison/tables.md").read_text("utf-8")
    ran = CliRunner().invoke(
        app, ["compare", "download", "a", "b", "--only-predicted"], catch_exceptions=False
    )
    assert "has no mask of them: 1" in ran.output and "without a reference: 1 (other)" in ran.output


def test_each_folder_is_read_in_its_own_labels(masks, tmp_path):
    masks("a"), masks("b", lambda labels, _: np.uint8([0, 2, 1, 3])[labels])
    assert refusal("download", "a", "b").startswith(
        "b: The two sides seem to number their labels differently"
    )
    folders = [(name, tmp_path / name) for name in "ab"]
    rows = FolderComparison(tmp_path / "download", folders, Choices(), editions={"b": "msd"}).findings().rows
    assert rows[0].repeats[0].scores == rows[1].repeats[0].scores


def test_a_table_gives_the_references_and_the_patients(masks, tmp_path):
    folder = masks("a", shifted)
    lines = [f"{case},p{index % 7},labels/{index}.nii.gz" for index, case in enumerate(CASES)]
    (tmp_path / "cases.csv").write_text("\n".join(["case,patient,label", *lines]))
    (tmp_path / "labels").mkdir()
    for index, case in enumerate(CASES):
        shutil.move(tmp_path / f"download/{case}/{case}-seg.nii.gz", tmp_path / f"labels/{index}.nii.gz")
    findings = findings_of(tmp_path / "cases.csv", folder)
    assert findings.rows[0].repeats[0].scores == evaluate(tmp_path / "cases.csv", folder).scores
    assert len(findings.patients) == 20 and len(set(findings.patients.values())) == 7
    assert list(
        evaluate(tmp_path / "cases.csv", folder / f"{CASES[5]}.nii.gz", only_predicted=True).scores
    ) == [CASES[5]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["download"], "NAME=FOLDER"),
        (["download", "x="], "NAME=FOLDER"),
        (["download", "x=nowhere"], "does not exist"),
        (["download", "x=download", "x=./download"], "given twice"),
        (["download", "x=download", "--baseline", "y"], "No folder is called 'y'"),
        (["download", "x=download", "--no-postprocess"], "--no-postprocess is only for comparing a dataset"),
        (["4", "--edition", "2021"], "--edition is only for comparing folders"),
    ],
)
def test_bad_arguments(masks, words, message):
    assert message in refusal(*words)
