"""Subclasses and mixins have the effect that they have on stock's trainer, resume, and are recorded truly."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.collate_outputs import collate_outputs
from typer.testing import CliRunner

from nnunet_gmln import trainers
from nnunet_gmln.architectures import HMNet
from nnunet_gmln.cli.main import app
from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.plans_file import read_plans
from nnunet_gmln.results.fold import Fold
from nnunet_gmln.results.loading import load_model
from nnunet_gmln.results.model import Model
from nnunet_gmln.trainers import nnUNetTrainerHMNet
from nnunet_gmln.trainers.data.loader import DeviceLoader
from nnunet_gmln.trainers.named import any_trainer
from tests.lab import rewrite_checkpoint, rewrite_json
from tests.trainers.test_runs import log_of, trained

pytestmark = pytest.mark.usefixtures("without_plots")


def recipe_of(trainer):
    return Fold(Path(trainer.output_folder)).recipe()


def interrupted_and_resumed(lab, trainer, plans=None):
    """Stops after the first of two epochs."""
    first = lab.trainer(trainer, deepcopy(plans))
    start_epoch = first.on_epoch_start
    first.on_epoch_start = lambda: 1 / (1 - first.current_epoch) and start_epoch()
    with pytest.raises(ZeroDivisionError):
        first.run_training()
    first._fold_lock.release()
    resumed = trained(lab.trainer(trainer, deepcopy(plans)), resume=True)
    assert resumed._steps_since_start == 2 and not list(Path(resumed.output_folder_base).glob("earlier"))
    return resumed


def test_a_loss_and_an_optimiser_that_are_replaced_after_initialize(scratch_lab):
    class Replacing(nnUNetTrainerHMNet):
        def initialize(self):
            super().initialize()
            self.loss = lambda logits, target: 100 + logits.mean()
            self.optimizer = torch.optim.RMSprop(self.network.parameters(), 1e-4)

    run = interrupted_and_resumed(scratch_lab, Replacing)
    assert min(run.logger.get_value("train_losses", None)) > 90
    assert run.optimizer.param_groups[0]["lr"] == 1e-4  # stock's scheduler, too, stays with the old optimiser
    state = torch.load(Fold(Path(run.output_folder)).final_checkpoint)["optimizer_state"]["state"][0]
    assert state["step"] == 4 and "square_avg" in state
    assert recipe_of(run)["settings"].items() >= {"optimizer": "RMSprop", "learning_rate": 1e-4}.items()


def test_a_loss_that_is_replaced_between_epochs(scratch_lab):
    class Switching(nnUNetTrainerHMNet):
        def on_train_epoch_start(self):
            self.loss = lambda logits, target, base=100 * self.current_epoch: base + logits.sigmoid().mean()
            super().on_train_epoch_start()

    first, second = trained(scratch_lab.trainer(Switching)).logger.get_value("train_losses", None)
    assert first < 10 and second >= 100


@pytest.mark.parametrize("order", [1, -1])
def test_stocks_number_of_epochs_in_either_order(scratch_lab, order):
    mixed = type("Mixed", (nnUNetTrainerHMNet, any_trainer("nnUNetTrainer_250epochs"))[::order], {})
    assert scratch_lab.trainer(mixed, read_plans(scratch_lab.preprocessed, "nnUNetPlans")).num_epochs == 250
    explicit = scratch_lab.trainer(mixed)
    assert explicit.num_epochs == 2 and "in place of the trainer's 250" in log_of(explicit)


@pytest.mark.parametrize(
    ("variant", "order"),
    [
        ("nnUNetTrainerAdam", 1),
        ("nnUNetTrainer_warmup", 1),
        ("nnUNetTrainer_warmup", -1),
        ("nnUNetTrainerCosAnneal", -1),
    ],
)
def test_stocks_optimisers_and_schedules(scratch_lab, variant, order):
    run = interrupted_and_resumed(
        scratch_lab, type("Mixed", (nnUNetTrainerHMNet, any_trainer(variant))[::order], {})
    )
    stock = scratch_lab.trainer(any_trainer(variant), scratch_lab.plans() | {"continue_training": False})
    stock.num_epochs = 2
    stock.initialize()
    assert (type(run.optimizer), run.optimizer.defaults) == (type(stock.optimizer), stock.optimizer.defaults)
    for stock.current_epoch in (0, 1):
        stock.on_train_epoch_start()
    assert run.logger.get_value("lrs", None) == pytest.approx(stock.logger.get_value("lrs", None))
    assert recipe_of(run)["settings"]["optimizer"] == type(stock.optimizer).__name__
    assert "muon" not in json.dumps(recipe_of(run)).lower() and isinstance(run.network, HMNet)


def test_a_scheduler_around_our_optimiser_gets_our_rate(scratch_lab):
    class Halving(nnUNetTrainerHMNet):
        def configure_optimizers(self):
            optimiser, _ = super().configure_optimizers()
            return optimiser, torch.optim.lr_scheduler.LambdaLR(optimiser, lambda epoch: 0.5**epoch)

    run = trained(scratch_lab.trainer(Halving))
    assert run.logger.get_value("lrs", None) == [3e-3, 1.5e-3]
    assert (
        recipe_of(run)["settings"].items()
        >= {"optimizer": "muon", "schedule": "own", "weight_decay": 0.05}.items()
    )


def test_stock_style_steps_and_numpy_in_the_log(scratch_lab):
    class AsInStock(nnUNetTrainerHMNet):
        train_step, validation_step = nnUNetTrainer.train_step, nnUNetTrainer.validation_step

    class Logging(nnUNetTrainerHMNet):
        on_validation_epoch_end = nnUNetTrainer.on_validation_epoch_end

        def on_train_epoch_end(self, outputs):
            self.logger.log("train_losses", np.mean(collate_outputs(outputs)["loss"]), self.current_epoch)

    plans = scratch_lab.plans(training_heads=False)  # which only our step trains
    ours = trained(scratch_lab.trainer(plans=deepcopy(plans))).logger.get_checkpoint()
    for trainer in (Logging, AsInStock):
        run = interrupted_and_resumed(scratch_lab, trainer, plans)
        for key in ("train_losses", "val_losses", "mean_fg_dice"):
            assert run.logger.get_value(key, None) == pytest.approx(ours[key], abs=1e-3)
        assert torch.load(Path(run.output_folder, "checkpoint_final.pth"), weights_only=True)
    assert "overrides train_step" in log_of(run) and recipe_of(run)["overrides"] == [
        "train_step",
        "validation_step",
    ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"optimizer": "sgd"}, (1e-2, 3e-5)),
        ({"optimizer": "muon"}, (3e-3, 0.05)),
        ({"optimizer": "adamw", "learning_rate": 0.5}, (0.5, 0.01)),
    ],
)
def test_each_optimiser_brings_its_rate_and_decay(scratch_lab, settings, expected):
    recipe = nnUNetTrainerHMNet.recipe_for(scratch_lab.plans(**settings))
    assert (recipe.learning_rate, recipe.weight_decay) == expected


def test_the_seed_fixes_the_data_of_stocks_loader(scratch_lab, monkeypatch):
    def weights(workers, name):
        monkeypatch.setenv("nnUNet_n_proc_DA", workers)
        return trained(
            scratch_lab.trainer(plans=scratch_lab.plans(name=name, loader="stock", epochs=1))
        ).network.state_dict()

    torch.testing.assert_close(weights("0", "first"), weights("2", "second"), rtol=0, atol=0)


def test_a_transform_on_the_device(scratch_lab):
    def fill(image, labels, random):
        return torch.full_like(image, random.integers(5, 1000)), torch.full_like(labels, 3)

    class Filling(nnUNetTrainerHMNet):
        def get_device_transforms(self):
            return [*super().get_device_transforms(), fill]

    run = scratch_lab.trainer(Filling)
    run.on_train_start()
    training, validation = next(run.dataloader_train), next(run.dataloader_val)
    assert (
        isinstance(run.dataloader_train, DeviceLoader) and recipe_of(run)["settings"]["augmentation"] == "own"
    )
    assert training["data"].min() >= 5 and len(training["data"].unique()) == 2 and training["target"].all()
    assert validation["data"].min() < 0


def test_the_older_signature_predicts(scratch_lab, monkeypatch):
    class Older(nnUNetTrainerHMNet):
        @staticmethod
        def build_network_architecture(
            name, settings, imports, inputs, outputs, enable_deep_supervision=True
        ):
            return HMNet(inputs, outputs, widths=(16, 16, 32, 32))

    run = trained(scratch_lab.trainer(Older, scratch_lab.plans(epochs=1)))
    with pytest.raises(InputError, match="--module"):
        load_model(run.output_folder_base).network("0")
    monkeypatch.setattr(Model, "_trainer", lambda _: Older)
    del run.network.decoder.seg_layers[1:]  # the training heads
    torch.testing.assert_close(
        load_model(run.output_folder_base).network("0").state_dict(), run.network.state_dict()
    )


def test_a_new_start_keeps_its_own_wandb_folder(scratch_lab):
    trained(scratch_lab.trainer(plans=scratch_lab.plans(epochs=1)))
    second = scratch_lab.trainer(plans=scratch_lab.plans(epochs=1))
    Path(second.output_folder, "wandb").mkdir()  # as nnU-Net's logger does when the trainer is made
    assert "Earlier results" in log_of(trained(second)) and Path(second.output_folder, "wandb").is_dir()


def test_a_papers_trainer_says_where_the_plans_differ(scratch_lab):
    run = scratch_lab.trainer("nnUNetTrainerHMNet_paper")
    run.on_train_start()
    assert "not the paper's, (2, [128, 128, 128])" in log_of(run)


@pytest.mark.parametrize("kind", ["folder", "checkpoint", "bundle"])
def test_pretrained_weights_keep_the_heads_of_the_same_regions(scratch_lab, tmp_path, kind):
    model = scratch_lab.model()
    paths = {
        "folder": model,
        "checkpoint": shutil.copy(model / "fold_1/checkpoint_final.pth", tmp_path),
        "bundle": tmp_path / "m.safetensors",
    }
    CliRunner().invoke(app, ["export", str(model), str(paths["bundle"])])
    run = scratch_lab.trainer("nnUNetTrainerGMLN", fold=1)
    maybe_load_checkpoint(run, False, False, str(paths[kind]))
    torch.testing.assert_close(
        dict(run.network.state_dict()), dict(load_model(model).folds["1"]), rtol=0, atol=0
    )
    run.on_train_start()
    assert (
        recipe_of(run)["pretrained"].items()
        >= {"path": str(paths[kind]), "fold": "1", "heads": "kept"}.items()
    )


def test_a_pretrained_model_that_does_not_fit_is_named(scratch_lab):
    two = scratch_lab.dataset_json | {"channel_names": {"0": "T1", "1": "FLAIR"}}
    for trainer, described, cause in (
        ("nnUNetTrainerGMLN", two, r"takes 4 channels \(T1, T1ce, T2, FLAIR\), and this dataset has 2"),
        ("nnUNetTrainerHMNet", None, "is another network"),
    ):
        with pytest.raises(InputError, match=cause):
            maybe_load_checkpoint(
                scratch_lab.trainer(trainer, dataset_json=described), False, False, str(scratch_lab.model())
            )


def test_plans_for_fine_tuning_take_the_models_spacing_and_network(scratch_lab, tmp_path):
    model = shutil.copytree(scratch_lab.model(), tmp_path / "model")

    def plans(name):
        result = CliRunner().invoke(
            app, ["plans", "7", "--pretrained", str(model), "--name", name, "--set", "epochs=1"]
        )
        assert "-tr nnUNetTrainerGMLN" in result.output, result.exception
        return read_plans(scratch_lab.preprocessed, name), result.output

    same, said = plans("tuned")
    run = scratch_lab.trainer(trainers.nnUNetTrainerGMLN, deepcopy(same))
    run.on_train_start()
    torch.testing.assert_close(
        dict(run.network.state_dict()), dict(load_model(model).folds["0"]), rtol=0, atol=0
    )
    assert "nnUNetv2_preprocess" not in said and run.configuration_manager.patch_size == [16] * 3

    def coarsen(planned):
        planned["configurations"]["3d_fullres"] |= {"spacing": [5.0] * 3, "use_mask_for_norm": [False] * 4}

    rewrite_json(model / "plans.json", coarsen)
    for final in model.glob("fold_*/checkpoint_final.pth"):
        rewrite_checkpoint(final, lambda checkpoint: coarsen(checkpoint["init_args"]["plans"]))
    finer, said = plans("finer")
    planned = finer["configurations"]["3d_fullres"]
    assert (planned["spacing"], planned["use_mask_for_norm"]) == ([5.0] * 3, [False] * 4)
    assert planned["data_identifier"] != "nnUNetPlans_3d_fullres" and "-plans_name finer" in said
    with pytest.raises(InputError, match="has changed since"):
        scratch_lab.trainer(trainers.nnUNetTrainerGMLN, same, fold=1).on_train_start()
