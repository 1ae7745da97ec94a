import csv
import json
import pickle
import re
import shutil
from html import escape

import numpy as np
import pytest
from typer.testing import CliRunner

from nnunet_gmln.brats.postprocessing import POSTPROCESSING_FILE, Postprocessing
from nnunet_gmln.cli.main import app
from nnunet_gmln.comparison import scorer
from nnunet_gmln.comparison.compare import Choices, Comparison
from nnunet_gmln.comparison.costs import count_parameters
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.folders import evaluate
from nnunet_gmln.results.folder import RunFolder
from tests.comparison.results import DATASET, GMLN, HMNET, ORGANS, STOCK, Results, tumour


@pytest.fixture
def results(tmp_path, monkeypatch):
    return Results(tmp_path, monkeypatch)


def compare(**choices):
    return Comparison(DATASET, Choices(**choices)).findings()


def shifted(labels, _):
    return np.roll(labels, 1, axis=1)


def with_speck(labels, _):
    labels[11, 15, 18:] = 3  # 0.016 ml
    return labels


def test_verdicts_follow_a_known_difference(results):
    results.add(STOCK, shifted)
    results.add(GMLN)
    results.add(HMNET, lambda labels, _: np.roll(labels, 2, axis=1))
    results.add("nnUNetTrainerDA5", shifted)
    findings = compare(postprocess=False)
    verdicts = {row.name: {found.verdict(1) for found in row.differences} for row in findings.rows}
    assert verdicts == {
        "stock": set(),
        "gmln": {"better"},
        "hmnet": {"worse"},
        "nnUNetTrainerDA5": {"not worse"},
    }
    # A box that is n voxels long and moved by one keeps (n - 1) / n of itself.
    by_region = [100 / 10, 100 / 7, 100 / 5]
    assert [found.mean for found in findings.row("gmln").differences] == pytest.approx(
        [np.mean(by_region), *by_region]
    )
    assert findings.row("gmln").differences[0].p > 11 / 20_001  # corrected for 12 tests
    assert "has no probabilities" in findings.notes[0]


@pytest.mark.parametrize("edition", ["2021", "2023-gli", "2024-gli"])
def test_scores_are_those_of_evaluate_for_every_candidate(tmp_path, monkeypatch, edition):
    def noisy(labels, index):
        random = np.random.default_rng(index)
        labels[labels == 3] = np.where(random.random((labels == 3).sum()) < 0.2, 3, 1)
        labels[10:, 13:, 16:], labels[11, 0, 19] = 2, 3
        return labels

    results = Results(tmp_path, monkeypatch, cases=1, edition=edition)
    run = results.add(STOCK, noisy, folds=[0])
    comparison = Comparison(DATASET, Choices())
    mask, reference = (
        run / "fold_0/validation/case_00.nii.gz",
        results.preprocessed / "gt_segmentations/case_00.nii.gz",
    )
    scored = comparison._scorer.score(mask, comparison._scorer.labels.read([reference]))
    assert len(scored["distinct"]) > 3
    for index in {scored["which"].index(each) for each in scored["which"]}:
        results.write(mask, scorer.CANDIDATES[index].apply(noisy(tumour(0), 0), comparison._record, 0.008))
        (expected,) = evaluate(reference, mask, dataset_json=run / "dataset.json").scores.values()
        np.testing.assert_equal(scorer.by_candidate(scored)[index], expected)


def test_thresholds_come_from_the_other_folds(results):
    results.add(STOCK, with_speck)
    run = results.add(GMLN, lambda labels, index: with_speck(labels, index) if index % 5 == 2 else labels)
    findings = compare()
    assert findings.row("stock").values(findings.metric).max() < 100
    assert findings.row("stock +pp").values(findings.metric).min() == 100
    # Only fold 2 could teach what fold 2 needs.
    assert findings.row("gmln +pp").scores == findings.row("gmln").scores
    assert (findings.row("gmln +pp").against, findings.row("stock +pp").against) == ("stock +pp", "stock")
    stored = (run / POSTPROCESSING_FILE).read_text()
    assert Postprocessing.from_json(json.loads(stored)) == Postprocessing(0.02, 0)
    compare(folds=[0, 1])
    assert (run / POSTPROCESSING_FILE).read_text() == stored


def test_runs_that_cannot_be_paired_are_refused(results):
    results.add(STOCK)
    run = results.add(GMLN, shift=1)
    with pytest.raises(InputError, match="different splits or cases"):
        compare()
    assert [row.name for row in compare(runs=["gmln"], postprocess=False).rows] == ["gmln"]
    shutil.rmtree(run)
    for folder, count in ((results.add(GMLN), 9), (run.with_name(run.name.replace(GMLN, STOCK)), 12)):
        (folder / "fold_3/training_log_1.txt").write_text(
            f"This split has {count} training and 3 validation cases."
        )
    with pytest.raises(InputError, match="12 training cases in one and 9"):
        compare()


def test_a_run_is_named_by_what_it_was(results):
    results.add(HMNET)
    results.add(HMNET, plans="short", epochs=2)
    own = results.add("nnUNetTrainerFastUNet", plans="own") / "plans.json"
    own.write_text(
        own.read_text().replace(
            '"batch_size"', '"architecture": {"network_class_name": "my.Net"}, "batch_size"'
        )
    )
    RunFolder(results.add("nnUNetTrainerStock_of_nnUNetTrainerDA5")).write_contender("da5")
    names = {row.name for row in compare(postprocess=False).rows}
    assert names == {"hmnet-1000epochs", "hmnet-2epochs", "control-Net", "da5"}


def test_unfinished_folds_and_unequal_budgets_are_stated(results):
    results.add(STOCK)
    results.add(f"{STOCK}_5epochs", epochs=5)
    results.add(f"{HMNET}_5epochs", epochs=5)
    run = results.add(f"{GMLN}_7epochs", epochs=7, folds=[0, 1, 2])
    (run / "fold_2/validation/summary.json").write_text('{"metric_per')
    shutil.copytree(run / "fold_0", run / "fold_all")
    for mask in results.add("nnUNetTrainerFastUNet", folds=[0]).rglob("*.nii.gz"):
        mask.unlink()
    findings = compare(postprocess=False, ensembles=())
    assert (findings.row("hmnet").against, findings.row("hmnet").notes) == ("stock-5epochs", [])
    unfinished, unequal, paired = findings.row("gmln").notes
    assert (
        "folds 2, 3, 4" in unfinished
        and "steps 1,750 against 1,250" in unequal
        and "folds 0, 1 only" in paired
    )
    assert findings.row("gmln").differences[0].patients == 6
    assert "nnUNetTrainerFastUNet" in findings.notes[0]
    assert compare(baseline="stock-1000*").row("hmnet").against == "stock-1000epochs"


def test_only_changed_masks_are_scored_again(results, monkeypatch):
    run = results.add(STOCK)
    first = compare()
    scored, score = [], scorer.Scorer.score
    monkeypatch.setattr(scorer.Scorer, "score", lambda *given: scored.append(given[1].name) or score(*given))
    (run / "dataset.json").write_text((run / "dataset.json").read_text())  # as every fold's start does
    assert compare().rows[0].scores == first.rows[0].scores
    results.write(run / "fold_1/validation/case_01.nii.gz", tumour(1) * 0)
    assert compare().rows[0].scores["case_01"]["WT"]["dice"] == 0
    assert scored == ["case_01.nii.gz"]
    assert "lesion_dice" in compare(protocol="brats2023").rows[0].scores["case_00"]["WT"]
    (run / "fold_1/validation/case_01.nii.gz").write_bytes(b"")
    with pytest.raises(InputError, match=r"case_01\.nii\.gz: the file is empty"):
        compare()


def test_an_ensemble_is_what_nnunet_makes(tmp_path, monkeypatch):
    from nnunetv2.ensembling.ensemble import merge_files
    from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIOWithReorient
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    results, random = Results(tmp_path, monkeypatch, cases=2), np.random.default_rng(0)

    def soft(labels, _):
        return random.random((3, *labels.shape), np.float32)

    runs = [results.add(trainer, folds=[0], soft=soft) for trainer in (STOCK, GMLN, HMNET)]
    findings = compare(postprocess=False)
    assert [row.name for row in findings.rows[3:]] == ["gmln+hmnet", "stock+gmln+hmnet"]

    files, writer = [run / "fold_0/validation/case_00.npz" for run in runs[1:]], SimpleITKIOWithReorient()
    reference = results.preprocessed / "gt_segmentations/case_00.nii.gz"
    files[0].with_suffix(".pkl").write_bytes(pickle.dumps(writer.read_images([reference])[1]))
    labels = LabelManager(results.described["labels"], results.described["regions_class_order"])
    merge_files(list(map(str, files)), str(tmp_path / "theirs"), ".nii.gz", writer, labels)
    expected = evaluate(reference, tmp_path / "theirs.nii.gz", dataset_json=runs[0] / "dataset.json")
    assert list(findings.row("gmln+hmnet").scores.values()) == list(expected.scores.values())

    files[1].write_bytes(files[1].read_bytes()[:999])
    with pytest.raises(InputError, match="damaged"):
        compare()


def test_a_dataset_that_is_not_brats_gets_every_file_with_its_names_as_text(tmp_path, monkeypatch):
    results = Results(tmp_path, monkeypatch, cases=5, spacing=(0.8, 0.8, 5), described=ORGANS)
    results.add(STOCK, lambda labels, _: np.where(labels == 3, 2, labels))  # wrong only where it is ignored
    results.add("nnUNetTrainer<i>", lambda labels, index: shifted(labels % 3, index))
    ran = CliRunner().invoke(app, ["compare", DATASET, "-o", str(tmp_path / "out")], catch_exceptions=False)
    assert "=liver & <b>: Dice (%)" in ran.output and "+pp (" not in ran.output

    text = {path.name: path.read_text("utf-8") for path in (tmp_path / "out").iterdir()}
    summary = list(csv.DictReader(text["summary.csv"].splitlines()))
    assert [(line["region"], float(line["mean"])) for line in summary[1:3]] == [
        ("'=liver & <b>", 100),
        ("cyst_$1$", 100),
    ]
    assert len(text["cases.csv"].splitlines()) == 1 + 2 * 5 * 2
    assert r"cyst\_\$1\$" in text["tables.tex"] and r"liver \& \<b\>" in text["tables.md"]
    page = text["report.html"]
    assert escape("liver & <b>") in page and "liver & <b>" not in page and "<i>" not in page
    assert {url[:5] for url in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
    assert not list(results.folder.glob(f"*/{POSTPROCESSING_FILE}"))


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"runs": ["hmnet"]}, "No run"),
        ({"baseline": "*"}, "several"),
        ({"folds": [7]}, "no finished fold"),
        ({"metric": "lesion_dice"}, "no metric"),
        ({"ensembles": ["gmln"]}, "two runs"),
        ({"ensembles": ["gmln+stock"]}, "no probabilities"),
    ],
)
def test_bad_choices_are_refused(results, choices, message):
    results.add(STOCK, folds=[0]), results.add(GMLN, folds=[0])
    with pytest.raises(InputError, match=message):
        compare(**choices)


def test_parameters_are_counted_once():
    from dynamic_network_architectures.architectures.unet import PlainConvUNet
    from torch import nn

    network = PlainConvUNet(1, 3, [2, 4, 8], nn.Conv3d, 3, [1, 2, 2], 2, 2, 2, norm_op=nn.BatchNorm3d)
    weights = network.state_dict()
    copies = {name: tensor.clone() for name, tensor in weights.items()}
    assert (
        count_parameters(weights) == count_parameters(copies) == sum(p.numel() for p in network.parameters())
    )


def test_real_results_give_costs_curves_and_the_graph(lab, tmp_path):
    model = lab.model()
    comparison = Comparison(model.parent.name, Choices(runs=[model.name], folds=[0, 1]), tmp_path)
    findings = comparison.findings()
    row = findings.rows[0]
    assert round(row.cost.parameters, -4) == 4_560_000 and row.cost.steps == 20
    assert row.cost.training_seconds > 0 and row.cost.memory_bytes > 0
    assert [len(curve.seconds) for curve in row.curves] == [2, 2]
    for case, fold in row.folds.items():
        summary = json.loads((model / f"fold_{fold}/validation/summary.json").read_text())
        assert row.scores[case]["WT"]["dice"] == pytest.approx(next(iter(summary["mean"].values()))["Dice"])
    np.testing.assert_allclose(findings.edges[0].weights.sum(axis=2), 1, rtol=1e-5)
    assert findings.examples[0].pictures[0][0] == "T1ce"
    assert "weights between modalities" in comparison.write(findings)[-1].read_text("utf-8")
