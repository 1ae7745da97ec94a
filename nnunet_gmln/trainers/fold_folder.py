"""Keeps a new run from destroying, or mixing with, the results of another."""

import json
import shutil
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import STAGING_PREFIX, write_json
from nnunet_gmln.plans_templates.recipe import Recipe

RECIPE_FILE = "recipe.json"
RECIPE_FORMAT = 1


def lock_fold(fold: Path) -> BaseFileLock:
    """Held until released or until the process ends, however it ends."""
    lock = FileLock(fold.with_name(f".{fold.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is training {fold}.") from None
    return lock


def remove_cut_writes(fold: Path) -> None:
    for staging in fold.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(staging)


def move_earlier_results(fold: Path, *, keep: Path) -> Path | None:
    """Moves a fold that has checkpoints to where nnU-Net does not look for folds, leaving only `keep`."""
    if not any(fold.glob("checkpoint_*.pth")):
        return None
    destination = fold.parent / "earlier" / f"{fold.name}_{datetime.now():%Y-%m-%d_%H-%M-%S.%f}"
    destination.parent.mkdir(exist_ok=True)
    fold.rename(destination)
    fold.mkdir(exist_ok=True)
    (destination / keep.name).rename(keep)
    for shared in fold.parent.glob("*.json"):  # the new run may replace the plans that these weights need
        shutil.copy(shared, destination)
    return destination


def check_plans_unchanged(
    fold: Path, plans: Mapping[str, Any], configuration: str, *, resuming: bool
) -> None:
    """All folds share one plans.json, so new plans would silently describe old weights."""
    saved_file = fold.parent / "plans.json"
    trained = {path.parent.name for path in fold.parent.glob("fold_*/checkpoint_*.pth")}
    if not resuming:
        trained.discard(fold.name)
    if not trained or not saved_file.is_file():
        return
    saved = json.loads(saved_file.read_bytes())
    before, now = (
        {"transpose_forward": p["transpose_forward"], **p["configurations"][configuration]}
        for p in (saved, plans)
    )
    if changed := [key for key in before | now if before.get(key) != now.get(key)]:
        raise InputError(
            f"{', '.join(changed)} changed in {plans['plans_name']} since {', '.join(sorted(trained))} was trained. "
            f"Restore the plans from {saved_file}, or give the new plans another name."
        )


def write_recipe(fold: Path, name: str, recipe: Recipe) -> None:
    write_json(fold / RECIPE_FILE, {"format": RECIPE_FORMAT, "name": name, "settings": recipe.model_dump()})


def check_recipe_unchanged(fold: Path, recipe: Recipe) -> None:
    if not (fold / RECIPE_FILE).is_file():  # nnU-Net's zip export leaves it out
        return
    saved, now = json.loads((fold / RECIPE_FILE).read_bytes())["settings"], recipe.model_dump()
    if changes := [
        f"{key} was {value} and is now {now[key]}" for key, value in saved.items() if value != now[key]
    ]:
        raise InputError(
            f"The recipe changed since {fold} was started: {'; '.join(changes)}. "
            "Restore the setting, or train anew without --c."
        )
