"""How plans and trainers name a network, and how it is built from them."""

import re
from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from typing import Any, get_type_hints

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from pydantic import TypeAdapter, ValidationError
from torch import nn

from nnunet_gmln.architectures import NETWORKS
from nnunet_gmln.errors import InputError

FROM_PLANS = (
    "from the plans"  # in place of a network's name: whatever the plans name, such as the stock U-Net
)

_PACKAGE = "nnunet_gmln.architectures"
_SET_BY_NNUNET = ("input_channels", "num_classes", "deep_supervision")


def class_path(network: str) -> str:
    module = NETWORKS[network].__module__
    return f"{_PACKAGE if module.startswith(_PACKAGE) else module}.{network}"


def network_in(configuration: Mapping[str, Any]) -> str | None:
    """The registered network that a configuration names, if any."""
    named = configuration.get("architecture", {}).get("network_class_name")
    return next((name for name in NETWORKS if class_path(name) == named), None)


def network_of_trainer(trainer: str) -> str | None:
    """For our trainers and stock's plain ones, without the seconds that importing a trainer takes."""
    networks = "|".join(map(re.escape, NETWORKS))
    known = re.fullmatch(
        rf"nnUNetTrainer(?:({networks})(?:_paper)?|FastUNet(?:_Muon)?|Stock)?(?:_\d+epochs?)?", trainer
    )
    return (known[1] or FROM_PLANS) if known else None


def setting_names(network: str) -> list[str]:
    parameters = signature(NETWORKS[network]).parameters.values()
    named = (p.name for p in parameters if p.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL))
    return [name for name in named if name not in _SET_BY_NNUNET]


def checked_network_settings(network: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """In the types that JSON has."""
    known, types = setting_names(network), get_type_hints(NETWORKS[network].__init__)
    checked = {}
    for key, value in settings.items():
        if key not in known:
            raise InputError(f"{network} has no setting {key!r}. Known: {', '.join(known)}.")
        try:
            adapter = TypeAdapter(types.get(key, Any))
            checked[key] = adapter.dump_python(adapter.validate_python(value), mode="json")
        except ValidationError as error:
            raise InputError(f"{network}'s {key} cannot be {value!r}. {error.errors()[0]['msg']}.") from None
    return checked


def architecture_entry(network: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The "architecture" of a configuration."""
    checked = checked_network_settings(network, settings)
    with torch.device("meta"):  # refuses values that are of the right type but out of range
        NETWORKS[network](input_channels=1, num_classes=1, **checked)
    return {"network_class_name": class_path(network), "arch_kwargs": checked, "_kw_requires_import": []}


def network_and_settings(
    trainer_network: str, configuration: ConfigurationManager
) -> tuple[str, dict[str, Any]]:
    """What a trainer of `trainer_network` builds from a configuration. It replaces nnU-Net's own networks."""
    in_plans, named = network_in(configuration.configuration), configuration.network_arch_class_name
    if trainer_network != FROM_PLANS and trainer_network not in NETWORKS:
        raise InputError(
            f"The network {trainer_network} is not loaded. If you trust its code, name it with --module."
        )
    if in_plans is None:
        if trainer_network != FROM_PLANS and not named.startswith("dynamic_network_architectures."):
            raise InputError(f"These plans are for {named}. Train them with nnUNetTrainerFastUNet.")
        return trainer_network, {}
    if trainer_network not in (FROM_PLANS, in_plans):
        raise InputError(f"These plans are for {in_plans}. Train them with nnUNetTrainer{in_plans}.")
    return in_plans, checked_network_settings(in_plans, configuration.network_arch_init_kwargs)


def build_network(
    trainer_network: str,
    configuration: ConfigurationManager,
    inputs: int,
    outputs: int,
    *,
    deep_supervision: bool,
    absent_channels: bool = False,
) -> nn.Module:
    name, settings = network_and_settings(trainer_network, configuration)
    if name == FROM_PLANS:
        return get_network_from_plans(
            *_architecture(configuration), inputs, outputs, deep_supervision=deep_supervision
        )
    network = NETWORKS[name](input_channels=inputs, num_classes=outputs, **settings)
    set_deep_supervision(network, deep_supervision)
    if absent_channels and (expect := getattr(network, "expect_absent_channels", None)):
        expect()
    return network


def has_deep_supervision(network: nn.Module) -> bool:
    """Whether it has nnU-Net's switch, and more than one head. With one, stock's weighting gives a NaN loss."""
    decoder = getattr(network, "decoder", None)
    return hasattr(decoder, "deep_supervision") and getattr(decoder, "output_strides", None) != (1,)


def set_deep_supervision(network: Any, enabled: bool) -> None:
    if hasattr(getattr(network, "decoder", None), "deep_supervision"):
        network.decoder.deep_supervision = enabled and has_deep_supervision(network)


def build_as_a_trainer_does(
    build: Callable[..., nn.Module],
    plans: PlansManager,
    configuration: ConfigurationManager,
    inputs: int,
    outputs: int,
    *,
    deep_supervision: bool,
) -> nn.Module:
    """`build` is a `build_network_architecture`, of either signature that nnU-Net loads."""
    is_current = "plans_manager" in signature(build).parameters
    return build(
        *((plans, configuration) if is_current else _architecture(configuration)),
        inputs,
        outputs,
        deep_supervision,
    )


def _architecture(configuration: ConfigurationManager) -> tuple[str, dict[str, Any], list[str]]:
    return (
        configuration.network_arch_class_name,
        configuration.network_arch_init_kwargs,
        configuration.network_arch_init_kwargs_req_import,
    )
