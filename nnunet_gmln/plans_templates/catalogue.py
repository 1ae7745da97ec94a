"""The named templates."""

import sys
import tomllib
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from nnunet_gmln.errors import InputError
from nnunet_gmln.user_modules import load_modules


@dataclass(frozen=True)
class Template:
    name: str
    description: str
    network: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    is_published: bool = True  # whether the paper has it


def templates() -> dict[str, Template]:
    """Ours, and one for each network that a user's module registers."""
    load_modules()
    if "nnunet_gmln.architectures" not in sys.modules:  # then nothing is registered, and torch need not load
        return _ours()
    from nnunet_gmln.architectures import NETWORKS

    registered = (
        Template(name.lower(), f"{name}, from {network.__module__}", name)
        for name, network in NETWORKS.items()
    )
    return _ours() | {template.name: template for template in registered if template.name not in _ours()}


@cache
def _ours() -> dict[str, Template]:
    entries = tomllib.loads((files("nnunet_gmln.plans_templates") / "templates.toml").read_text("utf-8"))
    return {name: Template(name, **entry) for name, entry in entries.items()}


def template_named(name: str) -> Template:
    if name not in templates():
        raise InputError(f"There is no template {name!r}. Choose from: {', '.join(templates())}.")
    return templates()[name]
