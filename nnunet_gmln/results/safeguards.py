"""Keeps a new run from destroying, or mixing with, the results of another."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import STAGING_PREFIX
from nnunet_gmln.results.fold import Fold
from nnunet_gmln.results.folder import RunFolder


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


def move_earlier_results(fold: Fold, *, log: Path) -> Path | None:
    """Moves a fold that has checkpoints to where nnU-Net does not look for folds. The new run's files stay."""
    if not fold.checkpoints:
        return None
    folder = fold.path
    destination = folder.parent / "earlier" / f"{folder.name}_{datetime.now():%Y-%m-%d_%H-%M-%S.%f}"
    destination.parent.mkdir(exist_ok=True)
    folder.rename(destination)
    folder.mkdir(exist_ok=True)
    for name in (log.name, "wandb"):
        if (destination / name).exists():
            (destination / name).rename(folder / name)
    for shared in folder.parent.glob("*.json"):  # the new run may replace the plans that these weights need
        shutil.copy(shared, destination)
    return destination


def check_plans_unchanged(
    fold: Fold, plans: Mapping[str, Any], configuration: str, *, resuming: bool
) -> None:
    """All folds share one plans.json, so new plans would silently describe old weights."""
    run = RunFolder(fold.path.parent)
    trained = [other.path.name for other in run.folds() if other.checkpoints and (resuming or other != fold)]
    if not trained or not run.plans_file.is_file():
        return
    before, now = (
        {"transpose_forward": p["transpose_forward"], **p["configurations"][configuration]}
        for p in (run.plans, plans)
    )
    if changed := [key for key in before | now if before.get(key) != now.get(key)]:
        raise InputError(
            f"{', '.join(changed)} changed in {plans['plans_name']} since {', '.join(trained)} was trained. "
            f"Restore the plans from {run.plans_file}, or give the new plans another name."
        )


def check_recipe_unchanged(fold: Fold, settings: Mapping[str, Any]) -> None:
    saved = fold.recipe().get("settings", {})
    if changes := [
        f"{key} was {value} and is now {settings[key]}"
        for key, value in saved.items()
        if value != settings[key]
    ]:
        raise InputError(
            f"The recipe changed since {fold.path} was started: {'; '.join(changes)}. "
            "Restore the setting, or train anew without --c."
        )
