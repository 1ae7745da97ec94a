import csv
import json
import pickle
import re
import shutil
from functools import partial
from html import escape

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from nnunet_gmln.brats.postprocessing import POSTPROCESSING_FILE, Postprocessing
from nnunet_gmln.brats.record import Record
from nnunet_gmln.cli.main import app
from nnunet_gmln.comparison import scorer
from nnunet_gmln.comparison.compare import Choices, Comparison
from nnunet_gmln.comparison.costs import count_parameters
from nnunet_gmln.comparison.report import prose
from nnunet_gmln.comparison.report.files import FIGURES, write_report
from nnunet_gmln.comparison.report.tables import Tables
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.folders import evaluate
from nnunet_gmln.results.folder import RunFolder
from tests.comparison.results import (
    CONTROL,
    DATASET,
    GMLN,
    HMNET,
    MUON,
    ORGANS,
    STOCK,
    Results,
    shifted,
    tumour,
)


@pytest.fixture
def results(tmp_path, monkeypatch):
    return Results(tmp_path, monkeypatch)


def compare(**choices):
    return Comparison(DATASET, Choices(**choices)).findings()


def scores_of(row):
    return row.repeats[0].scores


def with_speck(labels, _):
    labels[11, 15, 18:] = 3  # 0.016 ml
    return labels


def verdicts_of(findings):
    return {row.name: row.judgement.verdict for row in findings.rows if row.judgement}


def test_verdicts_follow_a_known_difference(tmp_path, monkeypatch):
    results = Results(tmp_path, monkeypatch, cases=40)
    results.add(STOCK, shifted)
    results.add(GMLN)
    results.add(HMNET, partial(shifted, by=2))
    results.add("nnUNetTrainerDA5", shifted)
    findings = compare(postprocess=False)
    assert verdicts_of(findings) == {"gmln": "better", "hmnet": "worse", "nnUNetTrainerDA5": "undecided"}
    assert 350 < findings.row("nnUNetTrainerDA5").judgement.patients_needed < 450  # 0.99 ** 408 is 0.05 / 3
    assert "For nnUNetTrainerDA5, the interval excludes" in prose.remarks(findings)[0]
    assert verdicts_of(compare(postprocess=False, margin=10))["nnUNetTrainerDA5"] == "not worse"
    # A box that is n voxels long and moved by one keeps (n - 1) / n of itself.
    by_region = [100 / 10, 100 / 7, 100 / 5]
    assert [found.mean for found in findings.row("gmln").differences] == pytest.approx(
        [np.mean(by_region), *by_region]
    )
    assert findings.row("gmln").judgement.p == pytest.approx(3 / 20_001)
    assert "has no probabilities" in findings.notes[0]
    in_mm = compare(postprocess=False, metric="hd95", region="et")
    assert (in_mm.row("hmnet").judgement.verdict, in_mm.row("hmnet").differences[3].mean) == ("worse", 2)
    assert in_mm.row("gmln").judgement.verdict == "undecided"  # a failure costs 374 mm


def test_secondary_rows_change_no_verdict(results):
    def soft(labels, _):
        return np.float32([labels > 0, labels % 2, labels == 3])

    for trainer, by in ((STOCK, 1), (GMLN, 0), (HMNET, 3)):
        results.add(trainer, partial(shifted, by=by), soft=soft)
    few, many = compare(postprocess=False, ensembles=()), compare()
    assert (len(few.rows), len(many.rows)) == (3, 10)
    assert [row.judgement for row in many.rows] == [row.judgement for row in few.rows] + [None] * 7


def test_a_difference_is_split_into_recipe_and_network(results):
    results.add(STOCK, partial(shifted, by=3))
    results.add(HMNET, shifted, recipe=MUON | {"learning_rate": 0.003})
    results.add(GMLN, recipe={"optimizer": "adam"})
    assert "gmln and hmnet cannot be split" in " ".join(prose.remarks(compare(postprocess=False)))
    results.add(CONTROL, recipe=MUON)
    findings = compare(postprocess=False)
    step, cause = np.mean([100 / 10, 100 / 7, 100 / 5]), findings.row("hmnet").cause
    assert (cause.recipe.mean, cause.network.mean) == pytest.approx((3 * step, -step))
    assert [(line[0], line[2][:6], line[3]) for line in Tables.of(findings).main[2].rows] == [
        ("control_muon", "the sa", "-"),
        ("hmnet", "-14.76", "control_muon"),
    ]
    text = " ".join(prose.remarks(findings))
    assert "of gmln cannot be split" in text and "learning rate of 0.003 against 0.002" in text
    alike = compare(postprocess=False, baseline="control_muon").row("hmnet").cause
    assert (alike.recipe, alike.network.mean) == (None, pytest.approx(-step))


def test_runs_that_differ_in_their_seed_are_one_method(results):
    def soft(labels, _):
        return np.zeros((3, *labels.shape), np.float32)

    results.add(STOCK, soft=soft)
    results.add("nnUNetTrainerStock", plans="again", recipe={}, seed=1, soft=soft)
    for seed in range(3):
        results.add(GMLN, partial(shifted, by=seed), plans=f"seed{seed}", recipe=MUON, seed=seed, soft=soft)
    results.add(GMLN, plans="slow", recipe=MUON | {"learning_rate": 1e-5}, seed=3)
    findings = compare(ensembles=["stock+*seed2*"], renames={"gmln-seed0": "GMLN"}, region="ET")
    assert [(row.name, len(row.repeats)) for row in findings.rows[:5]] == [
        *[("stock", 2), ("GMLN", 3), ("gmln-slow", 1), ("stock+GMLN", 2), ("stock +pp", 2)]
    ]
    assert findings.row("GMLN").differences[3].mean == pytest.approx(-20)
    assert Tables.of(findings).main[-1].rows[1] == [
        "GMLN",
        "3",
        "15",
        "80.00 ± 20.00",
        "100.00, 80.00, 60.00",
    ]
    assert "0, 1, 2 for GMLN" in prose.methods_paragraph(findings)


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
    scored = comparison._scorer.score([mask], comparison._scorer.rules.reference.read([reference]))
    assert len(scored["distinct"]) > 3
    for index in {scored["which"].index(each) for each in scored["which"]}:
        results.write(
            mask, scorer.CANDIDATES[index].apply(noisy(tumour(0), 0), Record.of(results.described), 0.008)
        )
        (expected,) = evaluate(reference, mask, dataset_json=run / "dataset.json").scores.values()
        np.testing.assert_equal(scorer.by_candidate(scored)[index], expected)


def test_thresholds_come_from_the_other_folds(results):
    results.add(STOCK, with_speck)
    run = results.add(GMLN, lambda labels, index: with_speck(labels, index) if index % 5 == 2 else labels)
    findings = compare()
    assert findings.row("stock").values(findings.metric).max() < 100
    assert findings.row("stock +pp").values(findings.metric).min() == 100
    # Only fold 2 could teach what fold 2 needs.
    assert findings.row("gmln +pp").repeats == findings.row("gmln").repeats
    assert [findings.row(name).against.name for name in ("gmln +pp", "stock +pp")] == ["stock +pp", "stock"]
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
    assert (findings.row("hmnet").against.name, findings.row("hmnet").notes) == ("stock-5epochs", [])
    unfinished, unequal, paired = findings.row("gmln").notes
    assert (
        "folds 2, 3, 4" in unfinished
        and "steps 1,750 against 1,250" in unequal
        and "folds 0, 1 only" in paired
    )
    assert findings.row("gmln").differences[0].patients == 6
    assert "nnUNetTrainerFastUNet" in findings.notes[0]
    assert compare(baseline="stock-1000*").row("hmnet").against.name == "stock-1000epochs"


def test_only_changed_masks_are_scored_again(results, monkeypatch):
    run = results.add(STOCK)
    first = compare()
    scored, score = [], scorer.Scorer.score
    monkeypatch.setattr(
        scorer.Scorer, "score", lambda *given: scored.append(given[1][0].name) or score(*given)
    )
    (run / "dataset.json").write_text((run / "dataset.json").read_text())  # as every fold's start does
    assert compare().rows[0].repeats == first.rows[0].repeats
    results.write(run / "fold_1/validation/case_01.nii.gz", tumour(1) * 0)
    assert scores_of(compare().rows[0])["case_01"]["WT"]["dice"] == 0
    assert scored == ["case_01.nii.gz"]
    assert "lesion_dice" in scores_of(compare(protocol="brats2023").rows[0])["case_00"]["WT"]


def test_a_bad_case_stops_no_other_and_allows_no_verdict(results, tmp_path):
    results.add(STOCK)
    run = results.add(GMLN, partial(shifted, by=3))
    (run / "fold_1/validation/case_01.nii.gz").write_bytes(b"")
    (results.preprocessed / "gt_segmentations/case_02.nii.gz").unlink()
    ran = CliRunner().invoke(app, ["compare", DATASET, "-o", str(tmp_path)])
    assert re.search(r"2 of 15 .*\ncase_01: .*the file is empty\ncase_02: .*missing", str(ran.exception))
    assert "undecided" in ran.output and "13 cases" in ran.output
    assert "the file is empty" in (tmp_path / "report.html").read_text("utf-8")
    assert not (run / POSTPROCESSING_FILE).exists()


def test_a_corrected_label_is_used_and_noted(results):
    run = results.add(STOCK)
    results.record_basis(run, 0)
    shutil.copytree(results.preprocessed / "gt_segmentations", results.raw / "labelsTr")
    assert compare().notes == []
    results.write(results.raw / "labelsTr/case_01.nii.gz", shifted(tumour(1)))
    for _ in ("before preprocessing again", "and after"):
        findings = compare()
        assert scores_of(findings.rows[0])["case_01"]["ET"]["dice"] == 0.8
        assert "Labels changed after training or preprocessing: case_01." in findings.notes[0]
        shutil.copy(results.raw / "labelsTr/case_01.nii.gz", results.preprocessed / "gt_segmentations")
    (results.raw / "dataset.json").write_text(json.dumps(ORGANS))
    with pytest.raises(InputError, match="now declares other labels"):
        compare()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": ["case_00", "case_01"]}, r"trained on cases that it validates \(case_00\)"),
        ({"train": ["case_01"]}, "other training cases"),
        ({"channels": ["T2", "T1", "T1ce", "FLAIR"]}, "Fold 0 of gmln was trained with other channels"),
        ({"patch_size": [8, 8, 8]}, "Folds 0 and 1 of gmln differ in their patch_size"),
    ],
)
def test_folds_are_held_to_what_they_recorded(results, changes, message):
    stock, gmln = (results.add(trainer, folds=[0, 1]) for trainer in (STOCK, GMLN))
    results.record_basis(stock, 0), results.record_basis(gmln, 1), results.record_basis(gmln, 0, **changes)
    with pytest.raises(InputError, match=message):
        compare()
    assert len(compare(folds=[1]).rows) == 2


def test_no_verdict_rests_on_a_run_whose_training_went_wrong(results):
    stock = results.add(STOCK)
    results.add(GMLN, partial(shifted, by=3))
    assert verdicts_of(compare()) == {"gmln": "worse"}
    checkpoint = {
        "network_weights": {},
        "trainer_name": STOCK,
        "init_args": {},
        "logging": {"train_losses": [np.nan]},
    }
    torch.save(checkpoint, stock / "fold_2/checkpoint_final.pth")
    findings = compare()
    assert verdicts_of(findings) == {"gmln": "undecided"}
    assert "Fold 2 ended with a training loss that was not finite" in findings.row("stock").notes[0]


def test_a_tiff_dataset_is_scored_at_the_spacing_of_its_sidecars(tmp_path, monkeypatch):
    from nnunetv2.imageio.tif_reader_writer import Tiff3DIO

    class Tiffs(Results):
        def write(self, path, voxels):
            path.parent.mkdir(parents=True, exist_ok=True)
            Tiff3DIO().write_seg(voxels, str(path), {"spacing": [5, 0.5, 2]})

    described = {
        "channel_names": {"0": "EM"},
        "labels": {"background": 0, "a": 1, "b": 2, "c": 3},
        "file_ending": ".tif",
    }
    results = Tiffs(tmp_path, monkeypatch, cases=1, described=described)
    (results.preprocessed / "gt_segmentations/case_00.json").unlink()  # which nnU-Net does not copy
    for trainer in (GMLN, HMNET):
        run = results.add(
            trainer, shifted, folds=[0], soft=lambda labels, _: np.eye(4)[labels].transpose(3, 0, 1, 2)
        )
        (run / "plans.json").write_text(
            (run / "plans.json").read_text().replace("SimpleITKIOWithReorient", "Tiff3DIO")
        )
    found = [scores_of(row)["case_00"]["c"] for row in compare().rows]
    assert [(each["hd95"], each["reference_ml"]) for each in found] == [(0.5, 0.4), (0.5, 0.4), (0, 0.4)]
    (run / "fold_0/validation/case_00.json").write_text("{}")
    with pytest.raises(InputError, match="spacing"):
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
    assert list(scores_of(findings.row("gmln+hmnet")).values()) == list(expected.scores.values())

    files[1].write_bytes(files[1].read_bytes()[:999])
    with pytest.raises(InputError, match="damaged"):
        compare()


def test_a_dataset_that_is_not_brats_gets_every_file_with_its_names_as_text(tmp_path, monkeypatch):
    results = Results(tmp_path, monkeypatch, cases=5, spacing=(0.8, 0.8, 5), described=ORGANS)
    results.add(STOCK, lambda labels, _: np.where(labels == 3, 2, labels))  # wrong only where it is ignored
    results.add("nnUNetTrainer<i>", lambda labels, index: shifted(labels % 3, index))
    ran = CliRunner().invoke(app, ["compare", DATASET, "-o", str(tmp_path / "out")], catch_exceptions=False)
    assert "=liver & <b>: Dice (%)" in ran.output and "+pp (" not in ran.output

    text = {path.name: path.read_text("utf-8") for path in (tmp_path / "out").glob("*.*")}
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
        ({"region": "RC"}, "no region"),
        ({"examples": ["case_01"]}, "no case is called"),
        ({"renames": {"hmnet": "H"}}, "no row is called"),
        ({"renames": {"gmln": "stock"}}, "Two rows"),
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
        assert scores_of(row)[case]["WT"]["dice"] == pytest.approx(
            next(iter(summary["mean"].values()))["Dice"]
        )
    np.testing.assert_allclose(findings.edges[0].weights.sum(axis=2), 1, rtol=1e-5)
    assert findings.examples[0].pictures[0][0] == "T1ce"
    page = write_report(findings, tmp_path)[-1].read_text("utf-8")
    assert "weights between modalities" in page and f"torch {torch.__version__.partition('+')[0]}" in page
    assert len(list((tmp_path / FIGURES).glob("*.pdf"))) == page.count('alt="Plot') + len(findings.examples)
