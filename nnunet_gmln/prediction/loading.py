"""Opens a model: an nnU-Net results folder, one of its folds, or a bundle."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from nnunet_gmln.brats.postprocessing import POSTPROCESSING_FILE
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json
from nnunet_gmln.prediction.bundle import read_bundle
from nnunet_gmln.prediction.checkpoints import read_checkpoint
from nnunet_gmln.prediction.model import Description, Model, chosen_folds

_CHECKPOINT = "checkpoint_final.pth"


def load_model(path: str | PathLike[str], folds: Sequence[str | int] | None = None) -> Model:
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. A model is a results folder or a bundle.")
    if path.suffix == ".pth":
        raise InputError(
            f"{path} is a single checkpoint. Give its results folder, which also holds the plans."
        )
    if path.is_file():
        return read_bundle(path, folds)
    if path.resolve().name.startswith("fold_"):
        return _read_results(path.resolve().parent, folds or [path.resolve().name.removeprefix("fold_")])
    return _read_results(path, folds)


def _read_results(folder: Path, wanted: Sequence[str | int] | None) -> Model:
    if not (folder / "plans.json").is_file():
        inside = "".join(f"\n  {plans.parent}" for plans in sorted(folder.glob("*__*/plans.json")))
        raise InputError(
            f"{folder} has no plans.json, so it is not a model.{inside and ' These are:'}{inside}"
        )
    started = {fold.name.removeprefix("fold_"): fold for fold in folder.glob("fold_*") if fold.is_dir()}
    finished = [name for name, fold in started.items() if (fold / _CHECKPOINT).is_file()]
    if not finished:
        raise InputError(f"No fold in {folder} has a {_CHECKPOINT}. Finish the training first.")
    checkpoints = {
        name: read_checkpoint(started[name] / _CHECKPOINT) for name in chosen_folds(finished, wanted)
    }
    first = next(iter(checkpoints.values()))
    description = Description(
        trainer=first["trainer_name"],
        configuration=first["init_args"]["configuration"],
        mirror_axes=first.get("inference_allowed_mirroring_axes") or (),
        plans=read_json(folder / "plans.json"),
        dataset_json=read_json(folder / "dataset.json"),
        postprocessing=read_json(folder / POSTPROCESSING_FILE)
        if (folder / POSTPROCESSING_FILE).is_file()
        else None,
        provenance={
            "epochs": {name: checkpoint.get("current_epoch") for name, checkpoint in checkpoints.items()},
            "recipes": {
                name: read_json(recipe)
                for name in checkpoints
                if (recipe := started[name] / "recipe.json").is_file()
            },
        },
    )
    return Model(
        description, {name: checkpoint["network_weights"] for name, checkpoint in checkpoints.items()}
    )
