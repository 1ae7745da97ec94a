"""Reads and writes plans without nnU-Net, which takes seconds to import."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json, write_json
from nnunet_gmln.plans_templates.recipe import PLANS_KEY


def configuration_of(plans: Mapping[str, Any], name: str) -> dict[str, Any]:
    """With what it inherits."""
    known, merged = dict(plans["configurations"]), dict[str, Any]()
    while True:
        if name not in known:
            names = ", ".join(plans["configurations"])
            raise InputError(f"{plans['plans_name']} has no configuration {name}, only: {names}.")
        own = known.pop(name)
        merged = own | merged
        if "inherits_from" not in own:
            return merged
        name = own["inherits_from"]


def read_plans(preprocessed: Path, name: str) -> dict[str, Any]:
    path = preprocessed / f"{name}.json"
    if not path.is_file():
        raise InputError(f"{path} does not exist. Run nnUNetv2_plan_and_preprocess for this dataset first.")
    plans = read_json(path)
    if not isinstance(plans, dict) or "configurations" not in plans:
        raise InputError(f"{path} is not a plans file.")
    return plans


def write_plans(preprocessed: Path, plans: Mapping[str, Any], *, overwrite: bool = False) -> Path:
    """Writes beside the source plans. A file that we did not write is never replaced."""
    path = preprocessed / f"{plans['plans_name']}.json"
    if path.exists():
        existing = read_plans(preprocessed, plans["plans_name"])
        if PLANS_KEY not in existing:
            raise InputError(f"{path} holds plans that nnunet-gmln did not write. Choose another --name.")
        if existing != plans and not overwrite:
            raise InputError(
                f"{path} exists with other settings. Choose another --name, or pass --overwrite."
            )
    write_json(path, plans)
    return path
