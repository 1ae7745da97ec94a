"""The table of cases gives what its folder gives, however a spreadsheet has saved it."""

import csv
import io
import json

import numpy as np
import pytest
import SimpleITK as sitk
from typer.testing import CliRunner

from nnunet_gmln.brats.importing import import_dataset
from nnunet_gmln.brats.phantoms import write_phantoms
from nnunet_gmln.cli.main import app
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.folders import evaluate
from nnunet_gmln.scans.cases import case_from_files, find_cases, unused_files
from tests.brats.support import CASE, FILES, file_of, run_without_torch, use_nnunet_folders, voxels_of
from tests.scans.test_discovery import LAYOUTS, PLAIN, others, write


def printed(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def content(cases):
    return [(case.name, case.patient, case.channels, case.labels, case.problems) for case in cases]


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def folder(tmp_path):
    cases = ("007/{}", "=1+1/{}", "Zoë, v/preop/{}")
    write(tmp_path / "Scans", [path for case in cases for path in others(case, PLAIN)] + ["007/adc"])
    return tmp_path / "Scans"


@pytest.fixture
def rows(folder):
    return list(csv.reader(io.StringIO(printed("cases", folder).stdout)))


def test_the_command_prints_cases_and_what_it_left_out(folder):
    result = run_without_torch("cases", folder)
    first, formula, visit = csv.DictReader(io.StringIO(result.stdout))
    files = (str(folder / "007" / f"{name}.nii.gz") for name in PLAIN.split())
    assert list(first.items()) == list(
        zip(("case", "patient", "T1", "T1ce", "T2", "FLAIR", "label"), ("007", "007", *files), strict=True)
    )
    assert (formula["case"], visit["case"], visit["patient"]) == ("'=1+1", "Zoë, v_preop", "Zoë, v")
    assert f"Left out: {folder / '007' / 'adc.nii.gz'}" in result.stderr


def test_an_edited_table_is_not_overwritten(folder, tmp_path):
    assert printed("cases", folder, "--output", tmp_path / "cases.csv").exit_code == 0
    assert content(find_cases(tmp_path / "cases.csv")) == content(find_cases(folder))
    assert unused_files(tmp_path / "cases.csv", []) == []
    assert "does not exist yet" in str(printed("cases", folder, "--output", tmp_path / "cases.csv").exception)


def test_every_layout_survives_its_table(tmp_path):
    for number, (expected, extras) in enumerate(LAYOUTS.values()):
        root = tmp_path / str(number)
        write(root, [*extras, *(path for _, _, files in expected for path in files.values())])
        (tmp_path / "cases.csv").write_text(printed("cases", root).stdout)
        assert content(find_cases(tmp_path / "cases.csv")) == content(find_cases(root))


SAVED_AS = {
    "semicolons and a BOM": lambda rows: "\ufeffsep=;\n" + saved(rows, delimiter=";"),
    "tabs": lambda rows: saved(rows, delimiter="\t"),
    "a title and empty rows": lambda rows: saved([["Our cases"], [], rows[0], [""] * 7, *rows[1:], []]),
    "capitals": lambda rows: saved([[*row[:2], *map(str.upper, row[2:])] for row in rows]),
    "other headings": lambda rows: saved(
        [["Case ID", "Subject", "t1w", "T1 post", "T2", "t2f", "Seg"], *rows[1:]]
    ),
    "reordered, with notes": lambda rows: saved(
        [["notes", *row[::-1], ""] for row in [rows[0], *rows[:0:-1]]]
    ),
    "spaces": lambda rows: saved([[f" {cell} " for cell in row] for row in rows]),
    "no leading zeros": lambda rows: saved([[cell.lstrip("0") for cell in row] for row in rows]),
    "relative, with backslashes": lambda rows: saved(
        [[cell[max(0, cell.find("Scans")) :].replace("/", "\\") for cell in row] for row in rows]
    ),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_spreadsheets(form, rows, folder, tmp_path):
    (tmp_path / "cases.CSV").write_text(SAVED_AS[form](rows), encoding="utf-8", newline="")
    assert content(find_cases(tmp_path / "cases.CSV")) == content(find_cases(folder))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "not a table of cases"),
        (b"id,age\n1,2\n", "not a table of cases"),
        (b"case,t1\n", "lists no case"),
        (b"case,t1c,t1gd\n", "t1c and t1gd mean the same"),
        (b"case,t1\n\xe9,a.nii\n", "CSV UTF-8"),
        (b"case,t1\n../a,a.nii\n", "line 2: .*a name that can be a file's"),
        (b"case,t1\n,a.nii\n", "line 2: .*needs a name"),
        (b"case,t1\np-1,a.nii\nP_1,b.nii\n", "line 3: .*also in line 2"),
        (b"case,t1\np1,a,b.nii\n", "line 2: .*more cells"),
        (b"case,patient,t1\np1,1.23E+11,a.nii\n", "rounded"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(text, cause, tmp_path):
    (tmp_path / "cases.csv").write_bytes(text)
    with pytest.raises(InputError, match=cause):
        find_cases(tmp_path / "cases.csv")


def test_a_file_in_two_rows_spoils_those_cases_only(rows, tmp_path):
    rows[2][5] = rows[1][5]
    (tmp_path / "cases.csv").write_text(saved(rows))
    assert ["gives it to 007, =1+1" in str(case.problems) for case in find_cases(tmp_path / "cases.csv")] == [
        True,
        True,
        False,
    ]


def test_a_brain_mask_is_given_like_a_channel(tmp_path):
    (tmp_path / "cases.csv").write_text("case,T1c,Brain mask\np1,p1_t1c.nii,own.nii\n")
    given = case_from_files({"brain_mask": tmp_path / "own.nii", "t1c": tmp_path / "p1_t1c.nii"})
    assert [given] == find_cases(tmp_path / "cases.csv")
    assert (given.brain_mask, list(given.channels)) == (tmp_path / "own.nii", ["T1ce"])


def test_a_table_mends_names_and_patients_for_import_and_evaluate(tmp_path, monkeypatch):
    use_nnunet_folders(tmp_path, monkeypatch)
    download, rows = tmp_path / "download", [["case", "patient", "t1c", "flair", "label"]]
    for number, name in enumerate(write_phantoms(download, 3)):
        files = [download / f"{number}{letter}.mha" for letter in "xyz"]
        for suffix, path in zip(("t1ce", "flair", "seg"), files, strict=True):
            sitk.WriteImage(sitk.ReadImage(file_of(download, suffix, name)), path)
        for suffix in FILES:
            file_of(download, suffix, name).unlink()
        (download / name).rmdir()
        rows.append([f"scan {number}", ("Ann", "ann", "")[number], *files])
    (table := tmp_path / "cases.csv").write_text(saved(rows))

    with pytest.raises(InputError, match="nnunet-gmln cases"):
        import_dataset(download, 1, edition="2021")
    with pytest.raises(InputError, match="--channels T1ce,FLAIR"):
        import_dataset(table, 1, edition="2021")
    result = printed("import", table, "--dataset-id", 1, "--edition", 2021, "--channels", "flair,t1gd")

    assert "Training cases: 3; patients: 2" in result.stdout
    assert "Could not tell the patient of scan 2," in result.stdout
    (dataset,) = (tmp_path / "nnUNet_raw").iterdir()
    assert json.loads((dataset / "dataset.json").read_text())["channel_names"] == {"0": "T1ce", "1": "FLAIR"}
    np.testing.assert_array_equal(
        voxels_of(dataset / "imagesTr" / "scan 1_0001.nii.gz").T,
        sitk.GetArrayFromImage(sitk.ReadImage(download / "1y.mha")),
    )
    scores = evaluate(table, dataset / "labelsTr", edition="2021").rows
    assert [row["dice"] for row in scores] == [1] * 9


def test_volumes_of_a_4d_file_keep_their_numbers(tmp_path):
    write(tmp_path / "task", ["imagesTr/BRATS_001", f"{CASE}/other"])
    (tmp_path / "cases.csv").write_text(printed("cases", tmp_path / "task").stdout)
    stacked, unread = find_cases(tmp_path / "cases.csv")
    assert [stacked.channels[key][0].volume for key in ("FLAIR", "T1", "T1ce", "T2")] == [0, 1, 2, 3]
    assert (unread.name, unread.channels) == (CASE, {})
