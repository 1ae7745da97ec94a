import gzip
import json
import shlex
import signal
from pathlib import Path

import pytest

from nnunet_gmln.cli.crossval import parse_folds
from nnunet_gmln.crossval import local
from nnunet_gmln.crossval.contenders import (
    EPOCHS_THAT_STOCK_OFFERS,
    SETTINGS_OF_STOCK,
    Conditions,
    choose_contenders,
    contenders,
    enter,
)
from nnunet_gmln.crossval.jobs import Job
from nnunet_gmln.crossval.processes import share_of_cores
from nnunet_gmln.crossval.progress import Tracker
from nnunet_gmln.crossval.scheduling import FINISHED, RUNNING, WAITING, run_jobs
from nnunet_gmln.crossval.study import Study
from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.plans_file import read_plans, write_plans
from tests.crossval.rehearsal import DATASET, Rehearsal, finish, is_gone, read_until, wait_until

ONCE = [0, 1, 2]
ONE_FOLD = ("--contenders", "stock", "--folds", "0")


@pytest.fixture
def rehearsal(tmp_path, monkeypatch):
    rehearsal = Rehearsal(tmp_path / "a folder", monkeypatch)
    yield rehearsal
    rehearsal.close()


@pytest.mark.parametrize("epochs", [7, 100, 1000])
@pytest.mark.parametrize("settings", [{}, {"steps_per_epoch": 9, "learning_rate": 0.1}])
def test_every_trainer_gets_the_same_budget(epochs, settings):
    from nnunet_gmln import trainers

    for entry in enter(list(contenders().values()), Conditions(epochs=epochs, settings=settings)):
        if entry.trainer.split("_")[0] == "nnUNetTrainer":
            assert not settings
            assert entry.trainer == {100: "nnUNetTrainer_100epochs", 1000: "nnUNetTrainer"}[epochs]
            continue
        plans = {"plans_name": entry.plans, "nnunet_gmln": {"training": entry.settings}}
        recipe = getattr(trainers, entry.trainer).recipe_for(plans)
        assert (recipe.epochs, recipe.steps_per_epoch) == (epochs, settings.get("steps_per_epoch", 250))
        assert (recipe.learning_rate == 0.1) == (bool(settings) and entry.contender.name != "stock")


def test_what_stock_offers_is_known():
    from nnunetv2.training.nnUNetTrainer.variants.training_length import nnUNetTrainer_Xepochs

    from nnunet_gmln.trainers.named import nnUNetTrainerStock

    for epochs in set(EPOCHS_THAT_STOCK_OFFERS) - {1000}:
        assert hasattr(nnUNetTrainer_Xepochs, f"nnUNetTrainer_{epochs}epochs")
    assert {"epochs", *SETTINGS_OF_STOCK} == nnUNetTrainerStock.usable_settings


def test_other_conditions_never_share_a_folder():
    variants = [{}, {"settings": {"seed": 1}}, {"settings": {"seed": 2}}, {"patch_size": (32,) * 3}]
    variants += [{"batch_size": 3}, {"epochs": 3}, {"source_plans": "other"}]
    entries = [entry for each in variants for entry in enter(list(contenders().values()), Conditions(**each))]
    assert len({(entry.trainer, entry.plans) for entry in entries}) == len(entries)


def test_ablation_is_the_papers_table():
    names = {contender.name for contender in choose_contenders(None, "gmln")}
    assert names == {"stock", "gmln_baseline", "gmln_g2mcim", "gmln_g2mcim_m2ae", "gmln"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contenders": ["gmnl"]}, "no contender"),
        ({"ablation": "unet"}, "gmln or hmnet"),
        ({"folds": [5]}, "no fold 5"),
        ({"epochs": 2, "settings": {"epochs": 3}}, "contradicts"),
        ({"settings": {"steps_per_epoch": 0}}, "cannot be"),
        ({"settings": {"colour": 1}}, "colour"),
        ({"contenders": ["stock"], "settings": {"optimizer": "muon"}}, "optimizer"),
        ({"plans": "missing"}, "does not exist"),
        ({"contenders": ["a=nnUNetTrainerNone"]}, "no trainer nnUNetTrainerNone.*--module"),
        ({"contenders": ["a=nnUNetTrainerBenchmark_5epochs"]}, "its own run_training"),
        ({"contenders": ["a=nnUNetTrainerHMNet_5epochs"]}, "fixes its epochs"),
        ({"contenders": ["a=nnUNetTrainerDA5", "b=nnUNetTrainerDA5"]}, "the same run"),
        ({"contenders": ["a=nnUNetTrainerDA5", "a=nnUNetTrainerAdam"]}, "Two contenders"),
        ({"contenders": ["stock=nnUNetTrainerDA5"]}, "another name"),
        ({"contenders": ["a=nnUNetTrainer:missing"]}, "does not exist"),
        ({"contenders": ["a/b=nnUNetTrainer"]}, "NAME=TRAINER"),
    ],
)
def test_bad_options_are_refused(rehearsal, options, message):
    with pytest.raises(InputError, match=message):
        Study.design(DATASET, **options).commands()


def test_settings_in_the_source_plans_reach_only_the_trainers_that_take_them(rehearsal):
    rehearsal.preprocessed.mkdir(parents=True)
    plans = {
        "configurations": {"3d_fullres": {}},
        "nnunet_gmln": {"training": {"epochs": 7, "optimizer": "adam"}},
    }
    (rehearsal.preprocessed / "mine.json").write_text(json.dumps(plans))
    stock, _, gmln, _ = Study.design(DATASET, plans="mine").entries
    assert (stock.trainer, stock.settings) == ("nnUNetTrainerStock_7epochs", {}) and stock.plans != "mine"
    assert (gmln.trainer, gmln.settings) == ("nnUNetTrainerGMLN_7epochs", {"optimizer": "adam"})


def test_any_trainer_gets_the_shared_budget(scratch_lab):
    from nnunet_gmln.trainers.named import any_trainer

    source = read_plans(scratch_lab.preprocessed, "nnUNetPlans")
    write_plans(
        scratch_lab.preprocessed, scratch_lab.plans("hmnet", "wide", widths=[48] * 4, optimizer="adam")
    )
    named = ["long=nnUNetTrainer_250epochs", "da5=nnUNetTrainerDA5", "wide=nnUNetTrainerHMNet:wide"]
    study = Study.design(7, contenders=named, folds=[0], epochs=3, settings={"steps_per_epoch": 4})
    study.prepare(print)
    runs = {}
    for job in study.jobs:
        run = runs[job.run.contender()] = scratch_lab.trainer(
            any_trainer(job.trainer), read_plans(scratch_lab.preprocessed, job.plans)
        )
        assert (run.num_epochs, run.num_iterations_per_epoch, run.num_val_iterations_per_epoch) == (3, 4, 50)
    assert (
        type(runs["da5"]).get_training_transforms is any_trainer("nnUNetTrainerDA5").get_training_transforms
    )
    assert runs["da5"].configuration_manager.configuration == source["configurations"]["3d_fullres"]
    assert runs["wide"].configuration_manager.network_arch_init_kwargs == {"widths": [48] * 4}
    assert runs["wide"].recipe.optimizer == "adam"


def test_folds_are_read_as_people_write_them():
    assert parse_folds("3, 0-1,1") == [0, 1, 3]
    for text in ("", "all", "3-1", "-1"):
        with pytest.raises(InputError):
            parse_folds(text)


def test_dry_run_prints_stock_commands_and_writes_nothing(rehearsal):
    before = set(rehearsal.root.rglob("*"))
    first, *trainings = map(shlex.split, rehearsal.run("--dry-run", "--epochs", "7").splitlines())
    assert first[:3] == ["nnUNetv2_plan_and_preprocess", "-d", "3"]
    assert len(trainings) == 20
    assert shlex.join(trainings[0]) == (
        f"nnUNetv2_train {DATASET} 3d_fullres 0 -tr nnUNetTrainerStock_7epochs -p nnUNetPlans --npz --c -device cpu"
    )
    assert set(rehearsal.root.rglob("*")) == before


def test_a_failure_stops_no_other_fold_and_a_rerun_does_the_rest(rehearsal):
    failing = rehearsal.flag("fail_nnUNetTrainerGMLN")
    output = rehearsal.run("--folds", "0", status=1)
    assert "gmln fold 0: failed: CUDA out of memory" in output
    assert len(rehearsal.epochs()) == 3
    failing.unlink()
    assert "1 of 4 folds to train" in rehearsal.run("--folds", "0")
    assert list(rehearsal.epochs().values()) == [ONCE] * 4
    assert len(rehearsal.events("command")) == 1

    splits_file = rehearsal.preprocessed / "splits_final.json"
    splits = json.loads(splits_file.read_text())
    assert all(len({case[:-4] for case in fold["val"]}) == 1 for fold in splits)  # by patient
    splits_file.write_text(json.dumps(splits[::-1]))
    assert "other validation cases" in rehearsal.run("--folds", "0", status=1)


def test_a_corrected_label_is_preprocessed_again_and_its_folds_are_redone(rehearsal):
    rehearsal.run(*ONE_FOLD)
    split = json.loads((rehearsal.preprocessed / "splits_final.json").read_text())[0]
    trained, validated = (
        rehearsal.raw / "labelsTr" / f"{split[side][0]}.nii.gz" for side in ("train", "val")
    )
    trained.write_bytes(gzip.compress(b""))  # the same content
    assert "0 of 1 folds to train" in rehearsal.run(*ONE_FOLD)

    validated.write_bytes(b"corrected")
    assert "stock fold 0 will be validated again" in rehearsal.run(*ONE_FOLD)
    assert (rehearsal.preprocessed / "gt_segmentations" / validated.name).read_bytes() == b"corrected"
    assert list(rehearsal.epochs().values()) == [ONCE] and len(rehearsal.events("command")) == 2

    trained.write_bytes(b"corrected")
    (basis,) = rehearsal.results.glob("*/fold_0/basis.json")
    for _ in ("with its record", "as an earlier release left it"):
        with pytest.raises(InputError, match=rf"labels of training cases \({split['train'][0]}\)\n.*--redo"):
            Study.design(DATASET, contenders=["stock"], folds=[0]).review(print)
        basis.unlink(missing_ok=True)
    assert "1 of 1 folds to train" in rehearsal.run(*ONE_FOLD, "--redo")
    assert list(rehearsal.epochs().values()) == [ONCE * 2] and len(rehearsal.events("command")) == 3
    assert len(list(rehearsal.results.glob("*/earlier/fold_0_*/checkpoint_final.pth"))) == 1


def test_stocks_own_trainer_is_held_to_its_plans_and_channels(rehearsal):
    rehearsal.run(*ONE_FOLD)
    plans_file = rehearsal.preprocessed / "nnUNetPlans.json"
    plans = json.loads(plans_file.read_text())
    plans["configurations"]["3d_fullres"]["spacing"] = [2, 2, 2]
    plans_file.write_text(json.dumps(plans), encoding="utf-8-sig")
    study = Study.design(DATASET, contenders=["stock"], folds=[1])
    for start in (lambda: study.prepare(print), lambda: study.jobs[0].start({})):
        with pytest.raises(InputError, match=r"spacing changed .*fold_0"):
            start()
    (rehearsal.raw / "dataset.json").write_text('{"file_ending": ".nii.gz", "channel_names": {"0": "T2"}}')
    with pytest.raises(InputError, match=r"channels in .* changed since the dataset was planned"):
        study.review(print)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_kill_ends_the_training_and_a_rerun_resumes_it(rehearsal, number):
    hold = rehearsal.flag("hold")
    process = rehearsal.start(*ONE_FOLD)
    wait_until(rehearsal.events)
    process.send_signal(number)
    wait_until(lambda: is_gone(rehearsal.events()[0]["pid"]))
    hold.unlink()
    rehearsal.run(*ONE_FOLD)
    assert list(rehearsal.epochs().values()) == [ONCE]


def test_killed_preprocessing_is_done_again(rehearsal):
    hold = rehearsal.flag("hold_preprocessing")
    process = rehearsal.start(*ONE_FOLD)
    wait_until(lambda: rehearsal.events("command"))
    process.kill()
    hold.unlink()
    rehearsal.run(*ONE_FOLD)
    assert rehearsal.events("command")[1]["command"] == "nnUNetv2_preprocess"


def test_two_commands_share_the_folds(rehearsal):
    hold = rehearsal.flag("hold")
    first = rehearsal.start("--folds", "0")
    wait_until(rehearsal.events)
    second = rehearsal.start("--folds", "0")
    read_until(second, "stock fold 0: held by another process")
    hold.unlink()
    finish(first), finish(second)
    assert list(rehearsal.epochs().values()) == [ONCE] * 4


def test_folds_are_spread_over_the_gpus_and_a_cut_checkpoint_is_passed_over(rehearsal, monkeypatch):
    monkeypatch.setattr(local, "visible_gpus", lambda: ["4", "6"])
    study = Study.design(DATASET, contenders=["stock"], folds=[0, 1])
    study.prepare(print)
    study.jobs[0].folder.path.mkdir(parents=True)
    (study.jobs[0].folder.path / "checkpoint_latest.pth").write_bytes(b"PK\3\4")
    states = run_jobs(study.jobs, local.Local("cuda", None, 2), lambda _: None)
    assert set(states.values()) == {FINISHED}
    assert {(event["fold"], event["gpu"]) for event in rehearsal.events()} == {(0, "4"), (1, "6")}


def job_in(folder, contender="gmln", fold=0):
    return Job(contender, Path(folder), f"trainer_{contender}", "plans", "3d_fullres", fold, 100, "cpu")


def test_a_trainer_started_by_hand_keeps_its_fold(tmp_path):
    job = job_in(tmp_path)
    lock = job.folder.lock()
    assert job.claim() is None
    lock.release()
    assert job.claim() is not None


def test_time_left_follows_the_logs(tmp_path):
    running, waiting = job_in(tmp_path), job_in(tmp_path, fold=1)
    running.folder.path.mkdir(parents=True)
    for day, epoch in ((9, 70), (10, 39)):  # resumed from an earlier checkpoint
        log = f"2026: Epoch {epoch} \n2026: train_loss -0.{epoch} \n2026: Pseudo dice [np.float32(0.5), nan, 0.7] \n"
        log += f"2026: Epoch time: 30.0 s \n2026: Epoch {epoch + 1} \n"
        (running.folder.path / f"training_log_2026_1_{day}_00_00_00.txt").write_text(log)
    assert Tracker().describe({running: RUNNING, waiting: WAITING}) == [
        "0 of 2 folds finished; about 80 min of training left",
        "  gmln fold 0: epoch 41 of 100, loss -0.390, pseudo Dice 0.600",
    ]


def test_helper_processes_fit_the_cores_unless_the_user_chose(monkeypatch):
    for name in share_of_cores(1, "cpu"):
        monkeypatch.delenv(name, raising=False)
    assert list(share_of_cores(2, "cpu").values()) == ["1", "1", "2"]
    assert list(share_of_cores(64, "cuda").values()) == ["8", "12", "1"]
    monkeypatch.setenv("nnUNet_n_proc_DA", "20")
    assert share_of_cores(2, "cpu")["nnUNet_n_proc_DA"] == "20"
