"""Opens a model: an nnU-Net results folder, one of its folds, one checkpoint, or a bundle."""

import logging
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from nnunet_gmln.errors import InputError
from nnunet_gmln.results import logs
from nnunet_gmln.results.basis import BOUND_TO_THE_WEIGHTS, labels_of, setup_changes, setup_of
from nnunet_gmln.results.bundle import read_bundle
from nnunet_gmln.results.checkpoints import OUR_KEY, cautions, read_checkpoint, setup_in
from nnunet_gmln.results.fold import FINAL_CHECKPOINT, Fold
from nnunet_gmln.results.folder import RunFolder
from nnunet_gmln.results.model import Description, FoldFacts, Model, chosen_folds

_LOG = logging.getLogger(__name__)

_Checkpoints = Mapping[str, dict[str, Any]]  # by fold


def load_model(path: str | PathLike[str], folds: Sequence[str | int] | None = None) -> Model:
    model = _read(Path(path), folds)
    for caution in model.cautions:
        _LOG.warning("Warning: %s is doubtful: %s.", path, caution)
    return model


def _read(path: Path, folds: Sequence[str | int] | None) -> Model:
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
    (name,) = chosen_folds([str(arguments["fold"])], wanted)
    fold = Fold(path.resolve().parent)
    folders = {name: fold} if fold.path.name == f"fold_{name}" else {}
    return _model(
        {name: checkpoint}, folders, is_final=path.name == FINAL_CHECKPOINT, **_described_in(checkpoint)
    )


def _read_run(run: RunFolder, wanted: Sequence[str | int] | None) -> Model:
    if not run.plans_file.is_file():
        inside = "".join(f"\n  {other.path}" for other in RunFolder.all_in(run.path))
        raise InputError(
            f"{run.path} has no plans.json, so it is not a model.{inside and ' These are:'}{inside}"
        )
    finished = [fold.name for fold in run.folds() if fold.final_checkpoint.is_file()]
    if not finished:
        others = "".join(f"\n  {path}" for fold in run.folds() for path in fold.checkpoints)
        raise InputError(
            f"No fold in {run.path} has a {FINAL_CHECKPOINT}. "
            f"Finish the training first{', or give one of these as the model:' if others else '.'}{others}"
        )
    folds = {name: run.fold(name) for name in chosen_folds(finished, wanted)}
    checkpoints = {name: read_checkpoint(fold.final_checkpoint) for name, fold in folds.items()}
    postprocessing = run.postprocessing()
    model = _model(
        checkpoints, folds, plans=run.plans, dataset_json=run.dataset_json, postprocessing=postprocessing
    )
    setups = {name: setup for name, checkpoint in checkpoints.items() if (setup := setup_in(checkpoint))}
    if not setups:
        return model
    first = min(setups)
    for name, setup in setups.items():
        if changed := setup_changes(setups[first], setup, BOUND_TO_THE_WEIGHTS):
            raise InputError(
                f"Folds {first} and {name} of {run.path} were trained with different {', '.join(changed)}, so they "
                "are not one model. Choose folds that go together with --fold."
            )
    shared = setup_of(run.plans, model.description.configuration, run.dataset_json)
    if changed := setup_changes(setups[first], shared, BOUND_TO_THE_WEIGHTS):
        # Stock's own trainer replaces both files whenever it starts a fold.
        _LOG.warning(
            "Warning: %s changed in %s after training. Using those in the checkpoints.",
            ", ".join(changed),
            run.path,
        )
        return _model(checkpoints, folds, postprocessing=postprocessing, **_described_in(checkpoints[first]))
    return model


def _described_in(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {key: checkpoint["init_args"][key] for key in ("plans", "dataset_json")}


def _model(
    checkpoints: _Checkpoints, folds: Mapping[str, Fold], *, is_final: bool = True, **described: Any
) -> Model:
    first = next(iter(checkpoints.values()))
    labels = labels_of(described["dataset_json"]) if is_final else {}  # only final weights were scored
    description = Description(
        trainer=first["trainer_name"],
        network=first.get(OUR_KEY, {}).get("network"),
        configuration=first["init_args"]["configuration"],
        mirror_axes=first.get("inference_allowed_mirroring_axes") or (),
        provenance={
            "epochs": {name: checkpoint.get("current_epoch") for name, checkpoint in checkpoints.items()},
            "recipes": {name: recipe for name, fold in folds.items() if (recipe := fold.recipe())},
        },
        facts={name: _facts(checkpoint, folds.get(name), labels) for name, checkpoint in checkpoints.items()},
        **described,
    )
    return Model(
        description, {name: checkpoint["network_weights"] for name, checkpoint in checkpoints.items()}
    )


def _facts(checkpoint: Mapping[str, Any], fold: Fold | None, labels: Mapping[str, list[int]]) -> FoldFacts:
    dropout = checkpoint.get(OUR_KEY, {}).get("channel_dropout", 0)
    facts = FoldFacts(channel_dropout=dropout, cautions=cautions(checkpoint, fold))
    if fold is None:
        return facts
    facts.training_cases = len(basis.training) if (basis := fold.basis()) else logs.training_cases(fold)
    is_seen = fold.name == "all" or logs.validates_on_training_cases(fold)
    if labels and not is_seen and (validated := fold.validated_files()):
        names = {frozenset(values): name for name, values in labels.items()}
        facts.validation_cases = len(validated)
        facts.dice = {
            names.get(frozenset(map(int, re.findall(r"\d+", key))), key): dice
            for key, dice in fold.validation_dice().items()
        }
    return facts
