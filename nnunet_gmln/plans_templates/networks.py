"""How a plans file names one of our networks."""

from collections.abc import Mapping
from inspect import signature
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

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


def network_named_in(architecture: Mapping[str, Any]) -> str | None:
    """Which of our networks a configuration's "architecture" names, if any."""
    return next((name for name in NETWORKS if architecture["network_class_name"] == _PACKAGE + name), None)
