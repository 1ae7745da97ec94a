"""Opens a model: an nnU-Net results folder, one of its folds, one checkpoint, or a bundle."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from nnunet_gmln.errors import InputError
from nnunet_gmln.results.bundle import read_bundle
from nnunet_gmln.results.checkpoints import OUR_KEY, read_checkpoint
from nnunet_gmln.results.fold import FINAL_CHECKPOINT
from nnunet_gmln.results.folder import RunFolder
from nnunet_gmln.results.model import Description, Model, chosen_folds


def load_model(path: str | PathLike[str], folds: Sequence[str | int] | None = None) -> Model:
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. A model is a results folder, a checkpoint or a bundle.")
    if path.suffix == ".pth":
        return _read_one_checkpoint(path, folds)
    if path.is_file():
        return read_bundle(path, folds)
    if path.resolve().name.startswith("fold_"):
        return _read_run(
            RunFolder(path.resolve().parent), folds or [path.resolve().name.removeprefix("fold_")]
        )
    return _read_run(RunFolder(path), folds)


def _read_one_checkpoint(path: Path, wanted: Sequence[str | int] | None) -> Model:
    """A checkpoint holds the plans and the dataset's description that it was trained with."""
    checkpoint = read_checkpoint(path)
    if not {"plans", "dataset_json", "fold"} <= (arguments := checkpoint["init_args"]).keys():
        raise InputError(f"{path} does not hold its plans. Give its results folder.")
    (fold,) = chosen_folds([str(arguments["fold"])], wanted)
    return _model({fold: checkpoint}, {}, plans=arguments["plans"], dataset_json=arguments["dataset_json"])


def _read_run(run: RunFolder, wanted: Sequence[str | int] | None) -> Model:
    if not run.plans_file.is_file():
        inside = "".join(f"\n  {other.path}" for other in RunFolder.all_in(run.path))
        raise InputError(
            f"{run.path} has no plans.json, so it is not a model.{inside and ' These are:'}{inside}"
        )
    finished = [fold.name for fold in run.folds() if fold.final_checkpoint.is_file()]
    if not finished:
        raise InputError(f"No fold in {run.path} has a {FINAL_CHECKPOINT}. Finish the training first.")
    folds = [run.fold(name) for name in chosen_folds(finished, wanted)]
    return _model(
        {fold.name: read_checkpoint(fold.final_checkpoint) for fold in folds},
        {fold.name: recipe for fold in folds if (recipe := fold.recipe())},
        plans=run.plans,
        dataset_json=run.dataset_json,
        postprocessing=run.postprocessing(),
    )


def _model(checkpoints: Mapping[str, dict[str, Any]], recipes: Mapping[str, Any], **described: Any) -> Model:
    first = next(iter(checkpoints.values()))
    description = Description(
        trainer=first["trainer_name"],
        network=first.get(OUR_KEY, {}).get("network"),
        configuration=first["init_args"]["configuration"],
        mirror_axes=first.get("inference_allowed_mirroring_axes") or (),
        provenance={
            "epochs": {name: checkpoint.get("current_epoch") for name, checkpoint in checkpoints.items()},
            "recipes": recipes,
        },
        **described,
    )
    return Model(
        description, {name: checkpoint["network_weights"] for name, checkpoint in checkpoints.items()}
    )
