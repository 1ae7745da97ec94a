"""The named templates."""

import tomllib
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from nnunet_gmln.errors import InputError


@dataclass(frozen=True)
class Template:
    name: str
    description: str
    network: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)


@cache
def templates() -> dict[str, Template]:
    entries = tomllib.loads((files("nnunet_gmln.plans_templates") / "templates.toml").read_text("utf-8"))
    return {name: Template(name, **entry) for name, entry in entries.items()}


def template_named(name: str) -> Template:
    if name not in templates():
        raise InputError(f"There is no template {name!r}. Choose from: {', '.join(templates())}.")
    return templates()[name]
