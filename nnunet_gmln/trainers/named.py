"""The trainers that users name. These names are in checkpoints and folder names, so they never change."""

from functools import cache

from nnunet_gmln.architectures import NETWORKS
from nnunet_gmln.plans_templates.recipe import Recipe
from nnunet_gmln.plans_templates.trainer_lookup import find_trainer
from nnunet_gmln.trainers.fast import FastTrainer
from nnunet_gmln.trainers.safe import SafeTrainer
from nnunet_gmln.trainers.tuned import TunedTrainer

_PAPERS_BATCH = (2, [128, 128, 128])
_PAPER_EPOCH = {"steps_per_epoch": "dataset", "validation_steps": "dataset"}


class nnUNetTrainerGMLN(TunedTrainer):
    network_name = "GMLN"


class nnUNetTrainerHMNet(TunedTrainer):
    network_name = "HMNet"
    default_recipe = TunedTrainer.default_recipe.updated({"learning_rate": 3e-3})


class nnUNetTrainerGMLN_paper(FastTrainer):
    network_name = "GMLN"
    recipe_name = "the GMLN-BTS paper's"
    papers_batch = _PAPERS_BATCH
    default_recipe = Recipe(
        epochs=800,
        optimizer="adamw",
        learning_rate=3e-5,
        weight_decay=0.01,
        schedule="poly",
        warmup_fraction=0.05,
    ).updated(_PAPER_EPOCH)


class nnUNetTrainerHMNet_paper(FastTrainer):
    network_name = "HMNet"
    recipe_name = "the HMNet paper's"
    papers_batch = _PAPERS_BATCH
    default_recipe = Recipe(
        epochs=500,
        optimizer="adam",
        learning_rate=1e-4,
        weight_decay=0,
        schedule="constant",
        augmentation="mirror_rotate",
    ).updated(_PAPER_EPOCH)


class nnUNetTrainerFastUNet(FastTrainer):
    """The control: the plans' network and stock's recipe, on our data pipeline and step."""


class nnUNetTrainerFastUNet_Muon(TunedTrainer):
    """The control with our recipe."""


class nnUNetTrainerStock(SafeTrainer):
    """The baseline: stock nnU-Net, but for the step budget and how checkpoints are saved."""


TRAINERS: dict[str, type[SafeTrainer]] = {
    name: trainer for name, trainer in globals().items() if name.startswith("nnUNetTrainer")
}


def trainer_named(name: str) -> type[SafeTrainer] | None:
    """One of the above, or the one that each registered network has."""
    network = name.removeprefix("nnUNetTrainer")
    return TRAINERS.get(name) or (_trainer_of(network) if network in NETWORKS else None)


@cache
def _trainer_of(network: str) -> type[SafeTrainer]:
    members = {"network_name": network, "__module__": __package__}
    return type(f"nnUNetTrainer{network}", (nnUNetTrainerFastUNet_Muon,), members)


def any_trainer(name: str) -> type:
    """Whatever `nnUNetv2_train -tr` would find."""
    return find_trainer(name, f"There is no trainer {name}. If it is your own, name its file with --module.")


@cache
def with_a_budget(name: str, trainer: str) -> type:
    """Another trainer as it is, but for what `nnUNetTrainerStock` changes: the budget, and how it saves."""
    return type(name, (nnUNetTrainerStock, any_trainer(trainer)), {"__module__": __package__})
