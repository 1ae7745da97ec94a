"""Plans name classes and functions that nnU-Net imports and calls, so a foreign model's are checked first."""

from pydoc import locate
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.networks import network_in
from nnunet_gmln.user_modules import load_modules

_LAYER_PACKAGES = ("torch.nn.", "dynamic_network_architectures.", "nnunet_gmln.architectures.")


def check_plans_run_no_foreign_code(plans: PlansManager, configuration: ConfigurationManager) -> None:
    settings = configuration.network_arch_init_kwargs
    imported = [settings[key] for key in configuration.network_arch_init_kwargs_req_import]
    trusted = (*_LAYER_PACKAGES, *(f"{module.__name__}." for module in load_modules()))
    network = None if network_in(configuration.configuration) else configuration.network_arch_class_name
    for name in filter(None, [network, *imported]):
        layer = locate(name) if name.startswith(trusted) and "__" not in name else None
        if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
            raise InputError(
                f"The plans name {name!r}, which is not a layer of PyTorch, dynamic-network-architectures or "
                "nnunet-gmln. If you trust its code, name it with --module."
            )
    # nnU-Net's search returns whatever a module has under the name, including what it merely imported.
    steps: list[Any] = [
        configuration.preprocessor_class,
        plans.label_manager_class,
        configuration.resampling_fn_data.func,
        configuration.resampling_fn_seg.func,
        configuration.resampling_fn_probabilities.func,
    ]
    for step in steps:
        if not getattr(step, "__module__", "").startswith(
            ("nnunetv2.preprocessing.", "nnunetv2.utilities.label_")
        ):
            raise InputError(f"The plans name {step!r}, which is not one of nnU-Net's preprocessing steps.")
    for scheme in configuration.normalization_schemes:
        if not scheme.endswith("Normalization"):
            raise InputError(f"The plans name {scheme!r}, which is not one of nnU-Net's normalisations.")
