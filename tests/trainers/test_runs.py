"""Whole runs: recipes, resuming, and the faults of stock training that we must not have."""

import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_gmln import trainers
from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.plans_file import read_plans
from nnunet_gmln.results.checkpoints import read_checkpoint
from nnunet_gmln.results.fold import Fold
from nnunet_gmln.trainers.data.loader import DeviceLoader
from tests.lab import CPU

pytestmark = pytest.mark.usefixtures("without_plots")


def trained(trainer, *, resume=False):
    maybe_load_checkpoint(trainer, resume, False)
    trainer.run_training()
    return trainer


def log_of(trainer):
    return Path(trainer.log_file).read_text()


def test_names():
    short = trainers.nnUNetTrainerGMLN_paper_5epochs
    assert issubclass(short, trainers.nnUNetTrainerGMLN_paper)
    assert short.recipe_for({}).epochs == 5
    assert pickle.loads(pickle.dumps(short)) is short
    assert not hasattr(trainers, "nnUNetTrainerGMLN_0epochs") and not hasattr(trainers, "nnUNetTrainerGMLNx")
    default = trainers.nnUNetTrainerHMNet.recipe_for({})
    assert (default.epochs, default.steps_per_epoch, default.optimizer) == (1000, 250, "muon")


def test_refusals_come_at_the_start(scratch_lab):
    stock = read_plans(scratch_lab.preprocessed, "nnUNetPlans")
    stock["configurations"]["cascade"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}
    for configuration, reason in (("2d", "2-D"), ("cascade", "cascade"), ("3d", "no configuration")):
        with pytest.raises(InputError, match=reason):
            trainers.nnUNetTrainerGMLN(stock, configuration, 0, scratch_lab.dataset_json, CPU)
    with pytest.raises(InputError, match="for GMLN"):
        scratch_lab.trainer("nnUNetTrainerHMNet", scratch_lab.plans("gmln"))
    with pytest.raises(InputError, match="epochs=2"):
        scratch_lab.trainer("nnUNetTrainerHMNet_5epochs")
    with pytest.raises(InputError, match="optimizer"):
        scratch_lab.trainer("nnUNetTrainerStock", scratch_lab.plans(optimizer="adam"))


def test_the_papers_epoch_is_one_pass_over_plain_plans(scratch_lab):
    plans = read_plans(scratch_lab.preprocessed, "nnUNetPlans")
    trainer = trained(scratch_lab.trainer("nnUNetTrainerHMNet_paper_1epoch", plans))
    assert trainer.num_iterations_per_epoch == 2  # 4 cases at batch 2
    assert type(trainer.optimizer) is torch.optim.Adam
    assert "Recipe: the HMNet paper's" in log_of(trainer)
    saved = json.loads(Path(trainer.output_folder, "recipe.json").read_text())
    assert saved["settings"]["augmentation"] == "mirror_rotate"


@pytest.mark.parametrize(
    ("trainer", "template", "labels"),
    [
        ("nnUNetTrainerGMLN", "gmln_deep_supervision", {"background": 0, "a": 1, "b": 2, "ignore": 3}),
        (
            "nnUNetTrainerHMNet",
            "hmnet_deep_supervision",
            {"background": 0, "ab": [1, 2], "a": [1], "ignore": 3},
        ),
        ("nnUNetTrainerFastUNet", "unet", {"background": 0, "a": 1, "b": 2, "c": 3}),
    ],
)
def test_deep_supervision_labels_and_ignore(scratch_lab, trainer, template, labels):
    dataset_json = scratch_lab.dataset_json | {"labels": labels, "regions_class_order": [2, 1]}
    plans = scratch_lab.plans(
        template, patch_size=(16, 16, 16) if template == "unet" else (13, 18, 16), epochs=1
    )
    run = trained(scratch_lab.trainer(trainer, plans, dataset_json=dataset_json))
    assert run._progress.skipped_steps == 0
    assert torch.tensor(run.logger.get_value("val_losses", None)).isfinite().all()
    if template != "unet":
        assert all(parameter.grad is not None for parameter in run.network.parameters())


def test_a_run_resumed_within_an_epoch_ends_with_the_same_weights(scratch_lab):
    whole = trained(scratch_lab.trainer(plans=scratch_lab.plans(name="whole")))
    interrupted = scratch_lab.trainer()
    interrupted.seconds_between_saves = 0
    step = interrupted.train_step

    def stop_at_the_last_step(batch):
        if interrupted._steps_since_start == 3:
            raise KeyboardInterrupt
        return step(batch)

    interrupted.train_step = stop_at_the_last_step
    with pytest.raises(KeyboardInterrupt):
        interrupted.run_training()
    interrupted._fold_lock.release()
    with pytest.raises(InputError, match="epochs was 2 and is now 3"):
        trained(scratch_lab.trainer(plans=scratch_lab.plans(epochs=3)), resume=True)
    resumed = trained(scratch_lab.trainer(), resume=True)
    assert resumed._steps_since_start == 1
    torch.testing.assert_close(resumed.network.state_dict(), whole.network.state_dict(), rtol=0, atol=0)
    assert resumed.logger.get_value("train_losses", None) == whole.logger.get_value("train_losses", None)


def test_the_time_left_does_not_multiply_the_trial(scratch_lab, monkeypatch):
    run, clock, paces = scratch_lab.trainer(plans=scratch_lab.plans(epochs=1, steps_per_epoch=3)), [0], []
    step = run.train_step

    def timed_step(batch):
        clock[0] += 2 if clock[0] else 100
        return step(batch)

    monkeypatch.setattr("nnunet_gmln.trainers.fast.monotonic", lambda: clock[0])
    run.train_step, run.save_is_due, run._save_within_epoch = timed_step, lambda: clock[0] > 100, paces.append
    trained(run)
    assert paces == [2]


KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from nnunetv2.run.run_training import run_training_entry
save = torch.save
def cut_short(checkpoint, path):
    if checkpoint["current_epoch"] == 2:
        open(path, "wb").write(b"PK")
        os.kill(os.getpid(), signal.SIGKILL)
    save(checkpoint, path)
torch.save = cut_short
run_training_entry()
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_run_killed_while_it_saves_resumes(scratch_lab, tmp_path):
    arguments = [7, "3d_fullres", 0, "-tr", "nnUNetTrainerHMNet", "-p", "short", "-device", "cpu"]
    results = {"nnUNet_results": os.environ["nnUNet_results"]}
    with pytest.raises(InputError, match="status -9"):
        scratch_lab.run(sys.executable, "-c", KILLED_WHILE_SAVING, *arguments, **results)
    output = scratch_lab.run("nnUNetv2_train", *arguments, "--c", **results)
    assert "Epoch 1" in output and "Epoch 0" not in output
    assert list(tmp_path.glob("results/*/*/fold_0/validation/summary.json"))
    assert not list(tmp_path.rglob(".partial-*"))


def test_a_second_start_keeps_the_first_runs_results(scratch_lab):
    plans = scratch_lab.plans("hmnet", epochs=1)
    first = trained(scratch_lab.trainer(plans=plans))
    final = Path(first.output_folder, "checkpoint_final.pth")
    before = final.read_bytes()

    validating = scratch_lab.trainer(plans=plans)
    maybe_load_checkpoint(validating, False, True)
    assert final.read_bytes() == before

    with Fold(final.parent).lock(), pytest.raises(InputError, match="Another process"):
        trained(scratch_lab.trainer(plans=plans))
    with pytest.raises(InputError, match="architecture changed"):
        trained(scratch_lab.trainer(plans=scratch_lab.plans("hmnet", skip=False), fold=1))

    second = trained(scratch_lab.trainer(plans=scratch_lab.plans("hmnet", epochs=1, seed=1)))
    (moved,) = final.parent.parent.glob("earlier/fold_0_*/checkpoint_final.pth")
    assert moved.read_bytes() == before != final.read_bytes()
    assert str(moved.parent) in log_of(second)


def test_persistent_nan_stops_the_run_with_a_good_checkpoint(scratch_lab):
    trainer = scratch_lab.trainer("nnUNetTrainerGMLN", scratch_lab.plans(steps_per_epoch=1, epochs=3))
    step = trainer.train_step

    def spoil_after_the_first_epoch(batch):
        return step(batch | {"data": batch["data"] * (torch.nan if trainer.current_epoch else 1)})

    trainer.train_step = spoil_after_the_first_epoch
    with pytest.raises(InputError, match="not finite in 2 of the last 3"):
        trainer.run_training()
    assert not Path(trainer.output_folder, "checkpoint_final.pth").exists()
    saved = read_checkpoint(Path(trainer.output_folder, "checkpoint_latest.pth"))["network_weights"]
    torch.testing.assert_close(trainer.network.state_dict(), saved, rtol=0, atol=0)


def test_pretrained_weights_with_other_classes(lab, scratch_lab):
    checkpoint = lab.model() / "fold_0" / "checkpoint_final.pth"
    labels = {"background": 0, "a": 1, "b": 2, "c": 3}
    trainer = scratch_lab.trainer(
        "nnUNetTrainerGMLN", dataset_json=scratch_lab.dataset_json | {"labels": labels}
    )
    maybe_load_checkpoint(trainer, False, False, str(checkpoint))
    assert "The heads are new" in log_of(trainer)
    key = "decoder.fusion.weight"
    assert torch.equal(trainer.network.state_dict()[key], read_checkpoint(checkpoint)["network_weights"][key])


def test_a_subclass_gets_its_transforms_through_the_stock_loader(scratch_lab, monkeypatch):
    class Blanking(trainers.nnUNetTrainerHMNet):
        @staticmethod
        def get_training_transforms(*args, **kwargs):
            stock = nnUNetTrainer.get_training_transforms(*args, **kwargs)
            return lambda **sample: (done := stock(**sample)) | {"image": done["image"] * 0}

    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    trainer = trained(scratch_lab.trainer(Blanking, scratch_lab.plans(epochs=1)))
    assert not isinstance(trainer.dataloader_train, DeviceLoader)
    assert not next(trainer.dataloader_train)["data"].any()


RANK = """
import sys, torch, torch.distributed as dist
from pathlib import Path
from tests.lab import Lab
lab, folder, rank = Lab(Path(sys.argv[1])), Path(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2)
trainer = lab.trainer("nnUNetTrainerGMLN", lab.plans("gmln_deep_supervision", seed=None))
step, images = trainer.train_step, []
trainer.train_step = lambda batch: (images.append(batch["data"]), step(batch))[1]
trainer.run_training()

from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.layers import BatchRenorm
torch.manual_seed(0)
x, norm = torch.randn(3, 2, 2, 2, 4).double().requires_grad_(), torch.nn.SyncBatchNorm(4).double()
ops.batch_norm(x[:1] if rank == 0 else x[1:], norm).pow(3).sum().backward()
(renorm := BatchRenorm(4).double())(x[:1] if rank == 0 else x[1:])
results = [trainer.network.state_dict(), images, x.detach(), x.grad, norm.state_dict(), renorm.moments]
torch.save(results, folder / f"{rank}.pt")
"""


OWN_STEP_AND_A_TRIAL = """
import sys, torch, torch.distributed as dist
from pathlib import Path
from nnunet_gmln import trainers
from nnunet_gmln.runtime import choice
from tests.lab import Lab
lab, folder, rank = Lab(Path(sys.argv[1])), Path(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2)

class OwnStep(trainers.nnUNetTrainerHMNet):
    def train_step(self, batch):
        self.optimizer.zero_grad()
        (loss := self.loss(self.network(batch["data"]), batch["target"])).backward()
        self.optimizer.step()
        return {"loss": loss.item()}

    def steps_to_come(self):
        return 10**9

choice.has_bf16 = lambda _: True
trainer = lab.trainer(OwnStep, lab.plans(seed=None, epochs=1))
trainer.run_training()
torch.save([trainer.network.state_dict(), trainer._stepper.path_in_words], folder / f"{rank}.pt")
"""


def on_two_ranks(program, lab, folder):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    environment["NNUNET_GMLN_CACHE"] = str(folder / "verdicts")
    commands = [[sys.executable, "-c", program, lab.root, folder, str(rank)] for rank in (0, 1)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    assert [process.wait(600) for process in processes] == [0, 0]
    return (torch.load(folder / f"{rank}.pt") for rank in (0, 1))


@pytest.mark.skipif(not dist.is_gloo_available(), reason="needs gloo")
def test_two_ranks_share_a_trial_and_average_the_gradients_of_an_own_step(scratch_lab, tmp_path):
    first, second = on_two_ranks(OWN_STEP_AND_A_TRIAL, scratch_lab, tmp_path)
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    assert first[1].split(":")[0] == second[1].split(":")[0]
    assert sorted("a stored trial" in said for _, said in (first, second)) == [False, True]


@pytest.mark.skipif(not dist.is_gloo_available(), reason="needs gloo")
def test_two_ranks_end_with_equal_weights_and_statistics(scratch_lab, tmp_path):
    first, second = on_two_ranks(RANK, scratch_lab, tmp_path)
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    assert first[0]["decoder.upsamplings.0.norm.running_mean"].any()
    assert not torch.equal(torch.cat(first[1]), torch.cat(second[1]))

    x, norm = first[2].requires_grad_(), torch.nn.BatchNorm3d(4).double()
    norm(x.movedim(-1, 1)).pow(3).sum().backward()
    torch.testing.assert_close(first[3] + second[3], x.grad)
    torch.testing.assert_close(first[4], norm.state_dict())
    moments = torch.stack([x, x**2]).detach().mean((1, 2, 3, 4))
    torch.testing.assert_close([first[5], second[5]], [moments] * 2)
