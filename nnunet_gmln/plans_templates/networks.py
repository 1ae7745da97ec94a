"""How a plans file names one of our networks."""

from collections.abc import Mapping
from inspect import signature
from typing import Any, get_type_hints

from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from pydantic import TypeAdapter, ValidationError
from torch import nn

from nnunet_gmln.architectures import GMLN, HMNet
from nnunet_gmln.errors import InputError

NETWORKS: dict[str, type[GMLN] | type[HMNet]] = {"GMLN": GMLN, "HMNet": HMNet}

_PACKAGE = "nnunet_gmln.architectures."
_SET_BY_NNUNET = ("input_channels", "num_classes", "deep_supervision")


def setting_names(network: str) -> list[str]:
    return [name for name in signature(NETWORKS[network]).parameters if name not in _SET_BY_NNUNET]


def checked_network_settings(network: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    known, types = setting_names(network), get_type_hints(NETWORKS[network].__init__)
    checked = {}
    for key, value in settings.items():
        if key not in known:
            raise InputError(f"{network} has no setting {key!r}. Known: {', '.join(known)}.")
        try:
            checked[key] = TypeAdapter(types[key]).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{network}'s {key} cannot be {value!r}. {error.errors()[0]['msg']}.") from None
    return checked


def architecture_entry(network: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The "architecture" of a configuration."""
    checked = checked_network_settings(network, settings)
    NETWORKS[network](1, 1, **checked)  # refuses values that are of the right type but out of range
    return {"network_class_name": _PACKAGE + network, "arch_kwargs": checked, "_kw_requires_import": []}


def network_and_settings(
    trainer_network: str | None, configuration: ConfigurationManager
) -> tuple[str | None, dict[str, Any]]:
    """Which of our networks a trainer builds from a configuration; None for another, such as the stock U-Net."""
    in_plans = next(
        (name for name in NETWORKS if configuration.network_arch_class_name == _PACKAGE + name), None
    )
    if in_plans is None:
        return trainer_network, {}
    if trainer_network not in (None, in_plans):
        raise InputError(f"These plans are for {in_plans}. Train them with nnUNetTrainer{in_plans}.")
    return in_plans, checked_network_settings(in_plans, configuration.network_arch_init_kwargs)


def build_network(
    trainer_network: str | None,
    configuration: ConfigurationManager,
    inputs: int,
    outputs: int,
    *,
    deep_supervision: bool,
) -> nn.Module:
    name, settings = network_and_settings(trainer_network, configuration)
    if name is None:
        return get_network_from_plans(
            configuration.network_arch_class_name,
            configuration.network_arch_init_kwargs,
            configuration.network_arch_init_kwargs_req_import,
            inputs,
            outputs,
            deep_supervision=deep_supervision,
        )
    deep_supervision = deep_supervision and settings.get("auxiliary_heads", False)
    return NETWORKS[name](inputs, outputs, deep_supervision=deep_supervision, **settings)
