"""A fold goes on only from what it was started with, and a run that goes wrong says why."""

import errno
import json
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from nnunetv2.run import run_training
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_gmln import trainers
from nnunet_gmln.errors import InputError, report_input_errors_plainly
from nnunet_gmln.results.fold import Fold
from nnunet_gmln.results.training_data import TrainingData
from nnunet_gmln.trainers.progress import Progress
from tests.lab import CPU, DATASET, rewrite_json
from tests.trainers.test_runs import log_of, trained

pytestmark = pytest.mark.usefixtures("without_plots")


def started(trainer):
    """Leaves what a kill after the first epoch would, without the cost of its steps."""
    trainer.on_train_start()
    for name in ("latest", "best"):
        trainer.save_checkpoint(str(Path(trainer.output_folder, f"checkpoint_{name}.pth")))
    trainer._background.wait()
    trainer._fold_lock.release()
    return Fold(Path(trainer.output_folder))


def resume(trainer):
    maybe_load_checkpoint(trainer, True, False)
    return trainer


def forget_basis(fold, is_recorded):
    if not is_recorded:
        (fold.path / "basis.json").unlink()


def swap_channels(described):
    names = described["channel_names"]
    names["0"], names["1"] = names["1"], names["0"]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_other_channels_or_labels_join_no_fold(own_lab, is_recorded):
    fold = started(own_lab.trainer())
    forget_basis(fold, is_recorded)
    shared = fold.path.with_name("dataset.json").read_bytes()
    described = own_lab.dataset_json
    described["nnunet_gmln"]["appearance"] = {"any": "thing"}
    assert resume(own_lab.trainer(dataset_json=described)).current_epoch == 1

    reordered = described | {"labels": dict(sorted(described["labels"].items()))}
    with pytest.raises(InputError, match="labels changed"):
        resume(own_lab.trainer(dataset_json=reordered))
    swap_channels(described)
    with pytest.raises(InputError, match=r"channels changed .*fold_0"):
        own_lab.trainer(fold=1, dataset_json=described).on_train_start()
    assert fold.path.with_name("dataset.json").read_bytes() == shared


def test_a_changed_parent_configuration_joins_no_fold(own_lab):
    def trainer(fold, **parent):
        plans = own_lab.plans()
        plans["configurations"]["3d_fullres"] |= parent
        plans["configurations"]["child"] = {"inherits_from": "3d_fullres", "batch_size": 2}
        return trainers.nnUNetTrainerHMNet(plans, "child", fold, own_lab.dataset_json, CPU)

    started(trainer(0))
    resume(trainer(0, batch_size=7))  # which the child does not inherit
    with pytest.raises(InputError, match="spacing changed"):
        trainer(1, spacing=[9, 9, 9]).on_train_start()


def test_changed_splits_are_not_resumed(own_lab):
    fold = started(own_lab.trainer())
    splits_file = own_lab.preprocessed / "splits_final.json"
    split = json.loads(splits_file.read_text())[0]
    assert (sorted(fold.basis().training), sorted(fold.basis().validation)) == (split["train"], split["val"])
    rewrite_json(splits_file, lambda splits: splits[0]["train"].reverse())
    resume(own_lab.trainer())
    rewrite_json(splits_file, list.reverse)
    with pytest.raises(InputError, match=r"other training cases .* other validation cases"):
        resume(own_lab.trainer())
    started(another := own_lab.trainer(fold=1))
    assert "Warning: fold_0 was trained with other training cases" in log_of(another)


def test_a_corrected_label_is_trained_on_only_once_preprocessed(own_lab):
    first, second, *_ = started(own_lab.trainer()).basis().training
    data = TrainingData.named(DATASET)
    shutil.copy(data.label_file(second), data.label_file(first))
    with pytest.raises(InputError, match=f"label of {first} changed since it was preprocessed"):
        own_lab.trainer(fold=1).on_train_start()
    resume(own_lab.trainer())  # on the data that it was started with

    data.discard([first])
    shutil.copy(data.label_file(first), data.prepared_label_file(first))  # by another configuration
    with pytest.raises(InputError, match="made from labels that have changed"):
        own_lab.trainer(fold=2).on_train_start()
    with pytest.raises(InputError, match=rf"other labels of training cases \({first}\)"):
        resume(own_lab.trainer())


def test_channels_reordered_since_planning_are_refused(own_lab):
    rewrite_json(own_lab.images.with_name("dataset.json"), swap_channels)
    with pytest.raises(InputError, match="changed since the dataset was planned"):
        own_lab.trainer().on_train_start()


def test_a_damaged_latest_checkpoint_gives_way_to_the_best(scratch_lab):
    best, latest = started(scratch_lab.trainer()).checkpoints
    latest.write_bytes(latest.read_bytes()[:100_000])
    assert f"Continuing from {best}" in log_of(resume(scratch_lab.trainer()))
    best.unlink()
    with pytest.raises(InputError, match=r"checkpoint_latest\.pth is cut short"):
        resume(scratch_lab.trainer())


@pytest.mark.parametrize("trainer", ["nnUNetTrainerHMNet", "nnUNetTrainerStock"])
def test_a_full_disk_names_the_checkpoint(scratch_lab, trainer, monkeypatch, capsys):
    resource = pytest.importorskip("resource")
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    run, limits = (
        scratch_lab.trainer(trainer, scratch_lab.plans(epochs=1)),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    run.initialize()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            run.save_checkpoint(final := str(Path(run.output_folder, "checkpoint_final.pth")))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, final)
    assert not list(Path(run.output_folder).glob("*[.-]p*"))
    report_input_errors_plainly()
    capsys.readouterr()
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert capsys.readouterr().err == f"Error: {caught.value}\n"


def test_files_with_a_byte_order_mark_are_read_by_nnunets_own_command(own_lab):
    for name in ("short", "splits_final", "dataset"):
        path = own_lab.preprocessed / f"{name}.json"
        path.write_text(path.read_text(), encoding="utf-8-sig")
    trainer = run_training.get_trainer_from_args(
        "7", "3d_fullres", 0, "nnUNetTrainerHMNet", "short", device=CPU
    )
    assert len(started(trainer).basis().training) == 4


@pytest.mark.parametrize("value", [float("inf"), [1, float("nan")], "one"])
def test_a_label_that_is_no_number(scratch_lab, value):
    with pytest.raises(InputError, match="'odd' of dataset"):
        scratch_lab.trainer(
            dataset_json=scratch_lab.dataset_json | {"labels": {"background": 0, "odd": value}}
        )


@pytest.mark.parametrize("trainer", ["nnUNetTrainerHMNet", "nnUNetTrainerStock"])
def test_a_run_that_skips_a_third_of_its_steps_is_no_success(scratch_lab, trainer, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    run = scratch_lab.trainer(trainer, scratch_lab.plans(epochs=1, steps_per_epoch=6))
    losses = iter([torch.nan, 1, 1] * 2)
    run.train_step = lambda _: {"loss": next(losses)}
    with pytest.raises(InputError, match="not finite in 2 of the last 6"):
        trained(run)
    assert not Fold(Path(run.output_folder)).final_checkpoint.exists()


@pytest.mark.parametrize(
    ("skips", "finished", "scales_its_loss", "stops"),
    [
        ([True] + [False] * 19, True, False, False),
        ([True] * 2 + [False] * 18, True, False, True),
        ([True] * 8 + [False] * 12, True, True, False),  # fp16 finds its scale
        ([True, False, False] * 100, False, True, False),
        ([True, False, False] * 400, False, True, True),
    ],
)
def test_how_many_skipped_steps_are_too_many(skips, finished, scales_its_loss, stops):
    progress = Progress()
    progress.record([1.0] * len(skips), skips)
    with pytest.raises(InputError) if stops else nullcontext():
        progress.check_learning(finished=finished, scales_its_loss=scales_its_loss)
