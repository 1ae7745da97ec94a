"""Stock plans in, our plans out. The preprocessed data is shared."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.catalogue import Template, template_named
from nnunet_gmln.plans_templates.networks import architecture_entry, network_in, setting_names
from nnunet_gmln.plans_templates.recipe import PLANS_FORMAT, PLANS_KEY, Recipe, checked_settings

MAX_PATCH_SIDE = 1024

_SMALLEST_FEATURE_MAP = 4  # as in nnU-Net's planner


def default_plans_name(template: str) -> str:
    return f"{template}_Plans"


def derive_plans(
    source: Mapping[str, Any],
    template: str,
    *,
    name: str | None = None,
    settings: Mapping[str, Any] | None = None,
    patch_size: Sequence[int] | None = None,
    batch_size: int | None = None,
) -> dict[str, Any]:
    """Applies a template to every single-stage 3-D configuration. `settings` are for training or the network."""
    preset, settings = template_named(template), dict(settings or {})
    name = name or default_plans_name(template)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*(_[A-Za-z0-9.-]+)*", name):
        raise InputError(f"{name!r} cannot name plans: use letters, digits, '.', '-' and single underscores.")
    configurations, inherited = _single_stage_3d(source), source.get(PLANS_KEY, {})
    first = next(iter(configurations.values()))
    if preset.network is None and (
        in_source := network_in(first)
    ):  # the source's own network, with its settings
        preset = Template(
            inherited.get("template", template), "", in_source, first["architecture"]["arch_kwargs"]
        )
    elif preset.network is not None and "pretrained" in inherited:
        raise InputError(
            f"A pretrained model brings its own network, so it cannot go with the template {template}."
        )
    network_keys = setting_names(preset.network) if preset.network else []
    known = [*Recipe.model_fields, *network_keys]
    for key in settings.keys() - set(known):
        raise InputError(f"Unknown setting {key!r}. Known for {template}: {', '.join(known)}.")
    network_settings = preset.settings | {key: settings.pop(key) for key in network_keys if key in settings}
    if patch_size is not None and not all(1 <= side <= MAX_PATCH_SIDE for side in patch_size):
        raise InputError(f"Each side of the patch must be between 1 and {MAX_PATCH_SIDE}.")

    for configuration in configurations.values():
        if batch_size is not None:
            configuration["batch_size"] = batch_size
        if patch_size is not None:
            configuration["patch_size"] = list(patch_size)
        if preset.network is not None:
            configuration["architecture"] = architecture_entry(preset.network, network_settings)
        elif patch_size is not None and "pretrained" not in inherited:  # whose weights fix the stages
            _fit_unet_to_patch(configuration)
    section = {"format": PLANS_FORMAT, "template": preset.name, "training": checked_settings(settings)}
    section |= {key: inherited[key] for key in inherited.keys() & {"pretrained"}}
    return {**source, "plans_name": name, "configurations": configurations, PLANS_KEY: section}


def _single_stage_3d(source: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    manager = PlansManager(deepcopy(dict(source)))
    configurations = {}
    for name in manager.available_configurations:
        configuration = manager.get_configuration(name).configuration
        if len(configuration["patch_size"]) == 3 and not configuration.get("previous_stage"):
            configurations[name] = {
                k: v for k, v in configuration.items() if k not in ("inherits_from", "next_stage")
            }
    if not configurations:
        raise InputError(f"{source['plans_name']} has no 3-D configuration, and both networks are 3-D.")
    return configurations


def _fit_unet_to_patch(configuration: dict[str, Any]) -> None:
    """Gives the U-Net the stages that nnU-Net's planner chooses for this patch."""
    patch, unet = configuration["patch_size"], configuration["architecture"]["arch_kwargs"]
    if "strides" not in unet:
        raise InputError("The source plans' network is not a U-Net. Derive from nnUNetPlans instead.")
    _, strides, kernels, fitting, _ = get_pool_and_conv_props(
        configuration["spacing"], patch, _SMALLEST_FEATURE_MAP, 999_999
    )
    if list(fitting) != patch:
        raise InputError(
            f"The U-Net cannot halve a patch of {patch} evenly. The next one is {list(map(int, fitting))}."
        )
    stages = len(strides)
    if stages < 3:
        raise InputError(f"A patch of {patch} is too small for the U-Net's deep supervision.")
    unet.update(n_stages=stages, strides=[list(s) for s in strides], kernel_sizes=[list(k) for k in kernels])
    widths = unet["features_per_stage"]
    unet["features_per_stage"] = [min(widths[0] * 2**stage, max(320, *widths)) for stage in range(stages)]
    for key, count in (
        ("n_conv_per_stage", stages),
        ("n_blocks_per_stage", stages),
        ("n_conv_per_stage_decoder", stages - 1),
    ):
        if key in unet:
            unet[key] = (unet[key] + unet[key][-1:] * count)[:count]
