"""Keeps a new run from destroying, or mixing with, the results of another."""

import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nnunet_gmln.brats.splits import stored_splits
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import STAGING_PREFIX
from nnunet_gmln.plans_templates.recipe import DEFAULTS_VERSION, Recipe
from nnunet_gmln.results import logs
from nnunet_gmln.results.basis import Basis, Setup, setup_changes, setup_of
from nnunet_gmln.results.fold import BEST_CHECKPOINT, LATEST_CHECKPOINT, Fold, is_intact
from nnunet_gmln.results.folder import RunFolder
from nnunet_gmln.results.training_data import TrainingData


def remove_cut_writes(fold: Fold) -> None:
    for staging in fold.path.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(staging)


@contextmanager
def staged_shared_files(run: RunFolder) -> Iterator[str]:
    """A folder whose files then replace the run's own, each at once. Finished folds depend on them."""
    with TemporaryDirectory(prefix=STAGING_PREFIX, dir=run.path) as staging:
        yield staging
        for file in Path(staging).iterdir():
            file.replace(run.path / file.name)


def move_earlier_results(fold: Fold, *, log: Path | None = None) -> Path | None:
    """Moves a fold that has checkpoints to where nnU-Net does not look for folds. The new run's files stay."""
    if not fold.checkpoints:
        return None
    folder = fold.path
    destination = folder.parent / "earlier" / f"{folder.name}_{datetime.now():%Y-%m-%d_%H-%M-%S.%f}"
    destination.parent.mkdir(exist_ok=True)
    folder.rename(destination)
    folder.mkdir(exist_ok=True)
    for name in (log.name, "wandb") if log else ():
        if (destination / name).exists():
            (destination / name).rename(folder / name)
    for shared in folder.parent.glob("*.json"):  # the new run may replace the plans that these weights need
        shutil.copy(shared, destination)
    return destination


def checkpoint_to_resume(wanted: Path) -> Path:
    """The best checkpoint stands in for a damaged latest one, but not for a final one."""
    best = wanted.with_name(BEST_CHECKPOINT)
    if is_intact(wanted):
        return wanted
    if wanted.name == LATEST_CHECKPOINT and best.is_file() and is_intact(best):
        return best
    raise InputError(
        f"{wanted} is cut short or damaged. Restore it, or delete it: --c then continues from an earlier "
        "checkpoint, or starts anew."
    )


def check_setup_unchanged(fold: Fold, setup: Setup, *, resuming: bool) -> None:
    """All folds share one plans.json and dataset.json, so new ones would silently describe old weights."""
    run = RunFolder(fold.path.parent)
    for other in run.folds():
        if (resuming or other != fold) and (changed := setup_changes_of(other, setup)):
            raise InputError(
                f"{', '.join(changed)} changed in {run.plans_name} or in dataset.json since {other.path} was "
                f"trained. Restore them as they are in {run.path}, or give the plans another name."
            )


def setup_changes_of(fold: Fold, now: Setup) -> list[str]:
    before = _setup_of_trained(fold) if fold.checkpoints else None
    return setup_changes(before, now) if before else []


def _setup_of_trained(fold: Fold) -> Setup | None:
    if basis := fold.basis():
        return basis.setup
    from nnunet_gmln.results.checkpoints import read_checkpoint, setup_in  # imports PyTorch

    with suppress(InputError):
        if setup := setup_in(read_checkpoint(fold.checkpoints[0], verified=False)):
            return setup
    run = RunFolder(fold.path.parent)
    return setup_of(run.plans, run.configuration_name, run.dataset_json) if run.plans_file.is_file() else None


def case_changes_of(fold: Fold, now: Basis) -> list[str]:
    """Of a fold without a record, only the number of training cases and the validated masks tell."""
    if not fold.checkpoints:
        return []
    if before := fold.basis():
        return before.case_changes(now)
    files = fold.validated_files()
    if files is not None and not _are_named_after(files, now.validation):
        return ["other validation cases"]
    return [] if logs.training_cases(fold) in (None, len(now.training)) else ["other training cases"]


def _are_named_after(files: Sequence[str], cases: Collection[str]) -> bool:
    endings = {files[0].removeprefix(case) for case in cases if files and files[0].startswith(case)}
    return any(set(files) == {case + ending for case in cases} for ending in endings)


def outdated_neighbours(fold: Fold, data: TrainingData) -> Iterator[str]:
    """The run's other folds that have other cases or labels than they would now be given."""
    splits = stored_splits(data.preprocessed) or []
    for index, split in enumerate(splits):
        other = RunFolder(fold.path.parent).fold(index)
        if other != fold and other.checkpoints and (changes := case_changes_of(other, data.basis({}, split))):
            yield f"{other.path.name} was trained with {' and '.join(changes)} than it would be now"


def check_resumable(fold: Fold, now: Basis) -> None:
    check_setup_unchanged(fold, now.setup, resuming=True)
    if changes := case_changes_of(fold, now):
        raise InputError(
            f"{fold.path} was started with {' and '.join(changes)} than splits_final.json and the dataset now "
            "give it. Restore them, or train anew without --c."
        )


def defaults_version(fold: Fold) -> int:
    """Of the default recipe that a fold with checkpoints began with. nnU-Net's zip export drops recipe.json."""
    from nnunet_gmln.results.checkpoints import OUR_KEY, read_checkpoint  # imports PyTorch

    with suppress(InputError):
        facts = fold.recipe() or read_checkpoint(fold.checkpoints[0], verified=False).get(OUR_KEY, {})
        return facts.get("defaults", 1)
    return DEFAULTS_VERSION


def check_recipe_unchanged(fold: Fold, settings: Mapping[str, Any]) -> None:
    saved = fold.recipe().get("settings", {})
    if saved:
        saved = Recipe().model_dump() | saved  # for the settings that earlier releases did not have
    if changes := [
        f"{key} was {saved[key]} and is now {value}"
        for key, value in settings.items()
        if value != saved.get(key, value)
    ]:
        raise InputError(
            f"The recipe changed since {fold.path} was started: {'; '.join(changes)}. "
            "Restore the setting, or train anew without --c."
        )
