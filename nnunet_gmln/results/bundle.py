"""One pickle-free file for a whole model: safetensors, with the description as JSON in its header."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from nnunet_gmln.brats.record import KEY as RECORD_KEY
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import atomic
from nnunet_gmln.plans_templates.recipe import PLANS_KEY
from nnunet_gmln.results.model import Description, Model, chosen_folds

BUNDLE_FORMAT = 1

_FORMAT_KEY = "nnunet_gmln_bundle"


def write_bundle(model: Model, path: Path) -> None:
    description = model.description.model_copy(update={"network": model.network_name}, deep=True)
    # Case and patient names are of no use to prediction, and may not be ours to share.
    description.dataset_json.get(RECORD_KEY, {}).pop("patients", None)
    description.dataset_json.pop("dataset", None)
    recipes = description.provenance.get("recipes", {}).values()
    for holder in (description.plans.get(PLANS_KEY, {}), *recipes):  # and nor are the folders of this machine
        if origin := holder.get("pretrained"):
            origin["path"] = Path(origin["path"]).name
    description.provenance |= {
        "exported": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {package: version(package) for package in ("nnunet-gmln", "nnunetv2", "torch")},
    }
    # Stock U-Nets hold each weight under several keys, and safetensors wants no shared memory.
    tensors, aliases = {}, {}
    for fold, weights in model.folds.items():
        first_keys: dict[tuple[int, tuple[int, ...]], str] = {}
        for key, tensor in weights.items():
            first = first_keys.setdefault((tensor.data_ptr(), tuple(tensor.shape)), key)
            if first == key:
                tensors[f"{fold}/{key}"] = tensor.contiguous().clone()
            else:
                aliases[f"{fold}/{key}"] = f"{fold}/{first}"
    header = {
        _FORMAT_KEY: str(BUNDLE_FORMAT),
        "description": json.dumps(description.model_dump()),
        "aliases": json.dumps(aliases),
    }
    with atomic(path) as draft:
        draft.write_bytes(save(tensors, header))


def read_bundle(path: Path, folds: Sequence[str | int] | None = None) -> Model:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header[_FORMAT_KEY] != str(BUNDLE_FORMAT):
                raise InputError(
                    f"{path} has bundle format {header[_FORMAT_KEY]}. Upgrade nnunet-gmln to read it."
                )
            description = Description.model_validate(json.loads(header["description"]))
            stored_as = {name: name for name in file.keys()} | json.loads(header["aliases"])  # noqa: SIM118
            available = {name.partition("/")[0] for name in stored_as}
            weights = {
                fold: {
                    name.partition("/")[2]: file.get_tensor(stored)
                    for name, stored in stored_as.items()
                    if name.startswith(f"{fold}/")
                }
                for fold in chosen_folds(sorted(available), folds)
            }
    except (SafetensorError, KeyError, ValidationError, json.JSONDecodeError):
        raise InputError(f"{path} is cut short, or is not a bundle from `nnunet-gmln export`.") from None
    return Model(description, weights)
