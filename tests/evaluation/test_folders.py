"""Pairing files and working out what their labels mean."""

import json
import shutil

import nibabel
import numpy as np
import pytest

from nnunet_gmln.brats.importing import import_dataset
from nnunet_gmln.brats.phantoms import write_phantoms
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation import rules
from nnunet_gmln.evaluation.folders import IncompleteEvaluation, evaluate
from nnunet_gmln.scans.volumes import read_volume, write_volume
from tests.brats.support import edit, save, shift, store_as, use_nnunet_folders, voxels_of

STOCK_CONVERTER = {
    "labels": {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]},
    "regions_class_order": [1, 2, 3],
}
DECATHLON_CONVERTER = {
    "labels": {"background": 0, "edema": 1, "non-enhancing tumor": 2, "enhancing tumour": 3}
}
AS_STOCK = {1: 2, 2: 1, 4: 3}


@pytest.fixture
def folders(tmp_path):
    """Makes a download of two cases and a folder of perfect predictions with their values mapped."""

    def make(edition="2021", table=None, name="{case}.nii.gz", dataset_json=None):
        cases = write_phantoms(tmp_path / "download", 2, edition=edition)
        lookup = np.uint8([(table or {}).get(value, value) for value in range(5)])
        for case in cases:
            (label,) = (tmp_path / "download").glob(
                f"labelsTr/{case}*" if edition == "msd" else f"*/{case}*seg*"
            )
            save(
                tmp_path / "out" / name.format(case=case),
                lookup[voxels_of(label)],
                nibabel.load(label).affine,
            )
        if dataset_json:
            (tmp_path / "out" / "dataset.json").write_text(json.dumps(dataset_json))
        return tmp_path / "download", tmp_path / "out"

    return make


def is_perfect(evaluation, cases=2):
    return len(evaluation.scores) == cases and all(
        (row["dice"], row["hd95"]) == (1, 0) for row in evaluation.rows
    )


@pytest.mark.parametrize(
    ("edition", "protocol"),
    [
        ("2021", "legacy"),
        ("msd", "legacy"),
        ("2023-met", "brats2023"),
        ("2025-met", "brats2024"),
        ("2024-ped", "brats2024"),
    ],
)
def test_edition_and_protocol_are_found(folders, edition, protocol):
    evaluation = evaluate(*folders(edition))
    assert is_perfect(evaluation)
    assert (evaluation.edition.name, evaluation.protocol.name) == (edition, protocol)


def test_paediatric_labels_without_a_4_are_ambiguous(folders):
    with pytest.raises(InputError, match="2023-ped and 2024-ped"):
        evaluate(*folders("2023-ped"))


@pytest.mark.parametrize(
    "name",
    [
        "{case}_seg.nii",
        "{case}-pred.nii.gz",
        "Net_{case}_pred_seg.nii.gz",
        "{case}/prediction.nii.gz",
        "{case}_seg.nii/inner.nii",
    ],
)
def test_names_of_predictions(folders, name):
    assert is_perfect(evaluate(*folders(name=name)))


@pytest.mark.parametrize("name", ["p{}_lesions.nii.gz", "bern/{}/seg.nii.gz", "p1/visit{}/tumor_mask.nii.gz"])
def test_a_file_is_one_case_and_both_sides_name_it_alike(tmp_path, name):
    for side in ("reference", "prediction"):
        for number in (1, 2):
            save(tmp_path / side / name.format(number), np.full((4, 4, 4), number, np.uint8))
    assert is_perfect(evaluate(tmp_path / "reference", tmp_path / "prediction", edition="2021"))


def test_references_in_folders_that_are_named_like_files(folders):
    download, out = folders()
    for path in list(download.rglob("*.nii.gz")):
        path.with_suffix("").mkdir()
        path.rename(path.with_suffix("") / "scanner_17.nii.gz")
    assert is_perfect(evaluate(download, out))


def test_nnunets_output_is_read_through_its_dataset_json(folders, tmp_path, monkeypatch):
    use_nnunet_folders(tmp_path, monkeypatch)
    download, out = folders(table={4: 3}, name="fold_0/validation/{case}.nii.gz")
    with pytest.raises(InputError, match=r"label 3.*--prediction-edition"):
        evaluate(download, out)
    dataset = import_dataset(download, 1).folder
    shutil.copy(dataset / "dataset.json", out)
    assert is_perfect(evaluate(download, out))
    assert is_perfect(evaluate(dataset / "labelsTr", out / "fold_0" / "validation"))
    assert is_perfect(evaluate(dataset, download))


@pytest.mark.parametrize("dataset_json", [STOCK_CONVERTER, DECATHLON_CONVERTER])
def test_other_converters_labels_are_matched_by_name(folders, dataset_json):
    assert is_perfect(evaluate(*folders(table=AS_STOCK, dataset_json=dataset_json)))


def test_unnamed_tissues_are_not_guessed(folders):
    with pytest.raises(InputError, match="--prediction-edition"):
        evaluate(*folders("2023-gli", dataset_json={"labels": {"background": 0, "a": 1, "b": 2, "c": 3}}))


def test_labels_that_trade_places_are_noticed(folders):
    pair = folders("2023-gli", table=AS_STOCK)
    with pytest.raises(InputError, match="predicted 1 lies on reference 2"):
        evaluate(*pair)
    assert is_perfect(evaluate(*pair, prediction_edition="msd"))
    assert is_perfect(evaluate(*pair, prediction_edition="2023-gli", relabel={1: 2, 2: 1}))


def note_edition(folder, edition):
    for path in folder.rglob("*.nii.gz"):
        volume = read_volume(path)
        write_volume(path, volume.voxels, volume, edition)


@pytest.mark.parametrize(
    ("edition", "noted", "table"),
    [
        ("2024-gli", "2021", {3: 4, 4: 0}),
        ("2021", "2024-gli", {4: 3, 0: 4}),
        ("2023-gli", "msd", {1: 2, 2: 1}),
        ("2024-ped", "2021", {1: 4, 2: 1, 3: 1, 4: 2}),
        ("2023-gli", "2024-ped", {3: 1, 1: 3, 2: 4}),
    ],
)
def test_a_mask_that_names_its_edition_is_translated_by_tissue(folders, edition, noted, table):
    download, out = folders(edition, table)
    note_edition(out, noted)
    rows = evaluate(download, out, protocol="legacy").rows
    assert [row["dice"] for row in rows] == [1] * 6


def test_an_option_beats_the_note_and_a_reference_may_have_one_too(folders, tmp_path):
    download, out = folders("2023-gli")
    note_edition(out, "msd")
    assert is_perfect(evaluate(download, out, prediction_edition="2023-gli"))
    renamed = next(out.iterdir()).rename(tmp_path / "a.nii.gz")
    assert evaluate(renamed, renamed).edition.name == "msd"


def test_a_4_that_may_be_enhancing_tumour_is_not_scored_as_a_cavity(folders):
    download, out = folders("2024-gli", {3: 4, 4: 0})
    with pytest.raises(InputError, match="--prediction-edition 2021"):
        evaluate(download, out)
    assert {row["dice"] for row in evaluate(download, out, prediction_edition="2021").rows[:5]} == {1}
    with pytest.raises(InputError, match="--edition 2021"):
        evaluate(out, download)


def test_a_model_that_finds_the_cavity_and_no_enhancing_tumour_is_scored(folders):
    (scores, _) = evaluate(*folders("2024-gli", {3: 1})).scores.values()
    assert (scores["ET"]["dice"], scores["RC"]["dice"]) == (0, 1)


def test_a_poor_model_is_still_scored(folders):
    evaluation = evaluate(*folders("2023-gli", table={2: 1, 3: 1}))
    assert [row["dice"] for row in evaluation.rows if row["region"] == "ET"] == [0, 0]


def test_the_predictions_edition_says_nothing_about_the_references(tmp_path):
    path = save(tmp_path / "a.nii.gz", np.ones((4, 4, 4), np.uint8))
    with pytest.raises(InputError, match="--edition"):
        evaluate(path, path, prediction_edition="msd")


def test_a_missing_prediction_is_an_error_unless_a_subset_is_meant(folders):
    download, out = folders()
    (out / "BraTS2021_00001.nii.gz").rename(out / "BraTS2021_00011.nii.gz")
    with pytest.raises(InputError, match=r"1 of 2 cases.*\nBraTS2021_00001: it has no prediction"):
        evaluate(download, out)
    evaluation = evaluate(download, out, only_predicted=True)
    assert is_perfect(evaluation, cases=1)
    assert evaluation.pairing.unreferenced == ["BraTS2021_00011"]


def test_references_named_in_two_ways_all_count(folders):
    download, out = folders()
    (out / "BraTS2021_00000.nii.gz").rename(out / "BraTS2021_00000_seg.nii.gz")
    assert is_perfect(evaluate(out, download))


def test_two_models_in_one_folder_are_refused(folders):
    folders(name="a_{case}.nii.gz")
    with pytest.raises(InputError, match="could be paired with"):
        evaluate(*folders(name="b_{case}.nii.gz"))


def test_another_orientation_is_fine_and_another_grid_is_not(folders):
    download, out = folders()
    first, second = sorted(out.iterdir())
    store_as(first, "SAR")
    shift(second, 10)
    with pytest.raises(InputError, match=r"1 of 2 .*\n.*00001.nii.gz: .*another grid"):
        evaluate(download, out)
    assert is_perfect(evaluate(download, out, trust_voxel_order=True))


def test_all_bad_cases_are_listed(folders):
    download, out = folders()
    first, second = sorted(out.iterdir())
    first.write_bytes(first.read_bytes()[:-20])
    edit(second, lambda voxels: voxels * 5)
    with pytest.raises(InputError, match=r"(?s)00000: .*cut short.*00001: .*label 5, 10, 20"):
        evaluate(download, out)


@pytest.mark.parametrize(
    ("size", "cause"), [(2**60, "there is not enough memory"), (-1, "failed with ValueError: negative")]
)
def test_a_case_that_fails_in_any_way_stops_no_other(folders, monkeypatch, size, cause):
    scored, score = [], rules.score

    def fails_once(*given):
        scored.append(None)
        return score(*given) if len(scored) > 1 else np.empty(size, np.uint8)

    monkeypatch.setattr(rules, "score", fails_once)
    with pytest.raises(IncompleteEvaluation, match=f"00000: {cause}") as raised:
        evaluate(*folders(), workers=1)
    assert is_perfect(raised.value.evaluation, cases=1)


def test_plain_labels_with_an_ignore_label(tmp_path):
    reference = np.zeros((10, 10, 4), np.uint8)
    reference[:4], reference[8:] = 1, 2
    prediction = np.zeros_like(reference)
    prediction[:2], prediction[8:] = 1, 1
    pair = [
        save(tmp_path / side / "liver_0001.nii.gz", labels, np.diag([1, 1, 5, 1])).parent
        for side, labels in (("reference", reference), ("prediction", prediction))
    ]
    described = tmp_path / "labels.json"
    described.write_text(json.dumps({"labels": {"background": 0, "liver": 1, "ignore": 2}}))

    (row,) = evaluate(*pair, dataset_json=described).rows

    assert (row["case"], row["region"], row["dice"], row["hd95"]) == ("liver_0001", "liver", 2 / 3, 2)
    shutil.copy(described, tmp_path / "prediction" / "dataset.json")
    assert evaluate(*pair).rows == [row]
    with pytest.raises(InputError, match="needs BraTS labels"):
        evaluate(*pair, protocol="brats2023")
