"""Training settings, and their place in a plans file."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from nnunet_gmln.errors import InputError

PLANS_KEY = "nnunet_gmln"
PLANS_FORMAT = 1
DEFAULTS_VERSION = 2  # of our trainers' default recipe
_RATE_AND_DECAY = {"sgd": (1e-2, 3e-5), "adam": (3e-4, 3e-5), "adamw": (1e-3, 0.01), "muon": (2e-3, 0.05)}


class Recipe(BaseModel):
    """How a network is trained. The defaults are stock nnU-Net's; "dataset" is one pass over the cases."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    epochs: PositiveInt = 1000
    steps_per_epoch: PositiveInt | Literal["dataset"] = 250
    validation_steps: PositiveInt | Literal["dataset"] = 50
    optimizer: Literal["sgd", "adam", "adamw", "muon"] = "sgd"
    learning_rate: float = Field(default=1e-2, gt=0)
    weight_decay: float = Field(default=3e-5, ge=0)
    muon_momentum: float = Field(default=0.95, ge=0, lt=1)
    muon_gradient_norm: float = Field(default=0.0, ge=0)  # at which it clips; 0 for never
    muon_min_side: int = Field(default=16, ge=2)  # of the matrices that Muon updates
    schedule: Literal["poly", "poly_by_epoch", "trapezoid", "constant"] = "poly_by_epoch"
    warmup_fraction: float = Field(default=0.0, ge=0, lt=1)
    training_heads: bool = False  # deep supervision for our networks, which have one head
    initial_weights: Literal["as_built", "tuned"] = "as_built"
    augmentation: Literal["nnunet", "mirror_rotate"] = "nnunet"
    channel_dropout: float = Field(default=0.0, ge=0, le=1)  # the share of patches that lack some channels
    loader: Literal["device", "stock"] = "device"
    seed: int | None = Field(default=None, ge=0, lt=2**63)

    def updated(self, settings: Mapping[str, Any]) -> "Recipe":
        for key in settings:
            if key not in Recipe.model_fields:
                raise InputError(
                    f"Unknown training setting {key!r}. Known: {', '.join(Recipe.model_fields)}."
                )
        try:
            return Recipe.model_validate({**self.model_dump(), **settings})
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"The training setting {problem['loc'][0]} cannot be {problem['input']!r}. {problem['msg']}."
            ) from None

    def with_defaults_for(self, optimizer: str) -> "Recipe":
        """Another optimiser brings its own rate and decay: Muon's decay is 1,667 times that of SGD."""
        if optimizer == self.optimizer:
            return self
        rate, decay = _RATE_AND_DECAY[optimizer]
        return self.updated({"optimizer": optimizer, "learning_rate": rate, "weight_decay": decay})


def training_settings(plans: Mapping[str, Any]) -> dict[str, Any]:
    """The checked settings that a plans file gives; none for stock plans."""
    section = plans.get(PLANS_KEY, {})
    for key in section.keys() - {"format", "template", "training", "pretrained"}:
        raise InputError(f"Unknown key {key!r} under {PLANS_KEY!r} in {plans['plans_name']}.json.")
    if section.get("format", PLANS_FORMAT) != PLANS_FORMAT:
        raise InputError(f"{plans['plans_name']}.json was written by a newer nnunet-gmln. Upgrade to use it.")
    return checked_settings(section.get("training", {}))


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return Recipe().updated(settings).model_dump(include=set(settings))
