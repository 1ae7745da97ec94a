"""The trainers that users name. These names are in checkpoints and folder names, so they never change."""

from nnunet_gmln.plans_templates.recipe import Recipe
from nnunet_gmln.trainers.fast import FastTrainer
from nnunet_gmln.trainers.safe import SafeTrainer

_MUON = {"optimizer": "muon", "weight_decay": 0.05, "schedule": "poly", "warmup_fraction": 0.05}
_PAPER_EPOCH = {"steps_per_epoch": "dataset", "validation_steps": "dataset"}


class nnUNetTrainerGMLN(FastTrainer):
    network_name = "GMLN"
    recipe_name = "Muon on nnU-Net's schedule"
    default_recipe = Recipe().updated(_MUON | {"learning_rate": 2e-3})


class nnUNetTrainerHMNet(FastTrainer):
    network_name = "HMNet"
    recipe_name = "Muon on nnU-Net's schedule"
    default_recipe = Recipe().updated(_MUON | {"learning_rate": 3e-3})


class nnUNetTrainerGMLN_paper(FastTrainer):
    network_name = "GMLN"
    recipe_name = "the GMLN-BTS paper's"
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


class nnUNetTrainerFastUNet_Muon(FastTrainer):
    """The control with our optimiser."""

    recipe_name = nnUNetTrainerGMLN.recipe_name
    default_recipe = nnUNetTrainerGMLN.default_recipe


class nnUNetTrainerStock(SafeTrainer):
    """The baseline: stock nnU-Net, but for the step budget and how checkpoints are saved."""


TRAINERS: dict[str, type[SafeTrainer]] = {
    name: trainer for name, trainer in globals().items() if name.startswith("nnUNetTrainer")
}
