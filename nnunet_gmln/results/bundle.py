"""One pickle-free file for a whole model: safetensors, with the description as JSON in its header."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from nnunet_gmln.brats.record import KEY as RECORD_KEY
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import atomic
from nnunet_gmln.plans_templates.networks import FROM_PLANS, network_of_trainer
from nnunet_gmln.plans_templates.recipe import PLANS_KEY
from nnunet_gmln.results.fold import versions
from nnunet_gmln.results.model import Description, Model, chosen_folds

BUNDLE_FORMAT = 1

_FORMAT_KEY = "nnunet_gmln_bundle"
_WITHOUT_ZERO_BLOCKS = ("GMLN", "HMNet", FROM_PLANS)  # a user's own network may hold such a block
_ZERO_BLOCK = bytes(2048)  # half of a disk's block, and more than the bias of a U-Net's widest layer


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
        "versions": versions(),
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
    described = json.dumps(description.model_dump())
    header = {
        _FORMAT_KEY: str(BUNDLE_FORMAT),
        "description": described,
        "aliases": json.dumps(aliases),
        "sha256": json.dumps({fold: _checksum(described, weights) for fold, weights in model.folds.items()}),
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
            checksums = json.loads(header.get("sha256", "{}"))
            available = checksums.keys() | {name.partition("/")[0] for name in stored_as}
            weights = {
                fold: {
                    name.partition("/")[2]: file.get_tensor(stored)
                    for name, stored in stored_as.items()
                    if name.startswith(f"{fold}/")
                }
                for fold in chosen_folds(sorted(available), folds)
            }
    except (SafetensorError, KeyError, ValidationError, json.JSONDecodeError):
        raise InputError(f"{path} is cut short, damaged or not a bundle from `nnunet-gmln export`.") from None
    if checksums:
        is_damaged = any(
            checksums.get(fold) != _checksum(header["description"], weights[fold]) for fold in weights
        )
    else:  # an earlier release wrote it, and only a stretch of zeros tells
        network = description.network or network_of_trainer(description.trainer)
        is_damaged = network in _WITHOUT_ZERO_BLOCKS and _ZERO_BLOCK in path.read_bytes()
    if is_damaged:
        raise InputError(f"{path} is damaged: its content is not what was exported. Copy or export it again.")
    return Model(description, weights)


def _checksum(description: str, weights: Mapping[str, Tensor]) -> str:
    """Of one fold, so that the others need not be read."""
    digest = hashlib.sha256(description.encode())
    for key, tensor in sorted(weights.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
