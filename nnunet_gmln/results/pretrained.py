"""A trained model as the start of another run: the plans that fit it, and its weights."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn

from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.networks import FROM_PLANS, architecture_entry, network_and_settings
from nnunet_gmln.plans_templates.plans_file import configuration_of
from nnunet_gmln.plans_templates.recipe import PLANS_KEY
from nnunet_gmln.results.basis import INTENSITIES, labels_of
from nnunet_gmln.results.model import Model
from nnunet_gmln.scans.cases import channel_names
from nnunet_gmln.scans.names import standard_name

_PREPROCESSING = ("spacing", "normalization_schemes", "use_mask_for_norm", "preprocessor_name")
_ORIENTATION = ("transpose_forward", "transpose_backward", "image_reader_writer")


def trainer_for(model: Model) -> str:
    """The trainer that builds the model's network from the plans of `plans_around`."""
    if model.network_name is None:
        return model.description.trainer
    name = network_and_settings(model.network_name, model.configuration)[0]
    return f"nnUNetTrainer{'FastUNet' if name == FROM_PLANS else name}"


def plans_around(
    model: Model, path: Path, source: Mapping[str, Any], dataset_json: Mapping[str, Any], configuration: str
) -> dict[str, Any]:
    """The source plans with the model's network, patch, spacing and normalisation."""
    _check_channels(model, dataset_json, path)
    theirs, plans = model.configuration.configuration, deepcopy(dict(source))
    own = configuration_of(plans, configuration)
    own = {key: value for key, value in own.items() if key not in ("inherits_from", "next_stage")}
    shared = [
        *_ORIENTATION,
        *([INTENSITIES] if "CTNormalization" in theirs["normalization_schemes"] else []),
    ]
    if dataset_json["file_ending"] != model.description.dataset_json["file_ending"]:
        shared.remove("image_reader_writer")
    if any(own[key] != theirs[key] for key in _PREPROCESSING) or any(
        plans[key] != model.description.plans[key] for key in shared
    ):
        own["data_identifier"] = f"pretrained-{model.fingerprint[:8]}_{configuration}"
    sides = zip(own["median_image_size_in_voxels"], own["spacing"], theirs["spacing"], strict=True)
    own["median_image_size_in_voxels"] = [voxels * old / new for voxels, old, new in sides]
    own |= {
        key: deepcopy(theirs[key]) for key in (*_PREPROCESSING, "patch_size", "batch_size", "architecture")
    }
    name, settings = network_and_settings(model.network_name or FROM_PLANS, model.configuration)
    if name != FROM_PLANS:
        own["architecture"] = architecture_entry(name, settings)
    origin = {"path": str(path.resolve()), "fingerprint": model.fingerprint}
    return plans | {
        **{key: model.description.plans[key] for key in shared},
        "configurations": {configuration: own},
        PLANS_KEY: plans.get(PLANS_KEY, {}) | {"pretrained": origin},
    }


def start_from(
    network: nn.Module, model: Model, path: Path, fold: int | str, dataset_json: Mapping[str, Any]
) -> dict[str, Any]:
    """Loads the weights, and returns where they came from.

    A fold starts from the model's fold of the same number, which on the same dataset has not seen its cases.
    """
    _check_channels(model, dataset_json, path)
    chosen = str(fold) if str(fold) in model.folds else min(model.folds)
    own, theirs = network.state_dict(), model.folds[chosen]
    keeps_heads = _outputs(dataset_json) == _outputs(model.description.dataset_json)
    weights = {}
    for key, tensor in own.items():
        fits = key in theirs and theirs[key].shape == tensor.shape
        is_head = "seg_layers." in key
        if not (fits or is_head):
            found = f"has the shape {list(theirs[key].shape)}" if key in theirs else "is missing"
            raise InputError(
                f"{path} is another network: its {key} {found}, and should be {list(tensor.shape)}. "
                "`nnunet-gmln plans --pretrained` writes plans that fit a model."
            )
        if fits and (keeps_heads or not is_head):
            weights[key] = theirs[key]
    network.load_state_dict(own | weights)
    return {
        "path": str(path.resolve()),
        "fingerprint": model.fingerprint,
        "dataset": model.description.plans.get("dataset_name"),
        "fold": chosen,
        "heads": "kept" if keeps_heads else "new",
    }


def _outputs(dataset_json: Mapping[str, Any]) -> list[tuple[str, bool]]:
    """The name of each label, and whether it is a region. Values differ between editions."""
    labels = {name: values for name, values in labels_of(dataset_json).items() if name != "ignore"}
    has_regions = any(len(values) > 1 for values in labels.values())
    names = labels if has_regions else sorted(labels, key=labels.__getitem__)
    return [(name.casefold(), has_regions) for name in names]


def _check_channels(model: Model, dataset_json: Mapping[str, Any], path: Path) -> None:
    theirs, own = channel_names(model.description.dataset_json), channel_names(dataset_json)
    is_reordered = list(map(standard_name, theirs)) != list(map(standard_name, own)) and sorted(
        map(standard_name, theirs)
    ) == sorted(map(standard_name, own))
    if len(theirs) != len(own) or is_reordered:
        raise InputError(
            f"{path} takes {len(theirs)} channels ({', '.join(theirs)}), and this dataset has {len(own)} "
            f"({', '.join(own)}). Fine-tuning needs as many channels, in the same order."
        )
