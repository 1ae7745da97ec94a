"""A trained model in memory, whether it came from a results folder or from a bundle."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from pydantic import BaseModel
from torch import Tensor, nn

from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.networks import build_as_a_trainer_does, build_network, network_of_trainer
from nnunet_gmln.plans_templates.trainer_lookup import find_trainer
from nnunet_gmln.results.basis import labels_of
from nnunet_gmln.results.trust import check_plans_run_no_foreign_code


class FoldFacts(BaseModel):
    """How one fold was trained, and how well it did. It names no case."""

    channel_dropout: float = 0
    cautions: list[str] = []
    training_cases: int | None = None
    validation_cases: int | None = None
    dice: dict[str, float | None] = {}  # by label or region, as nnU-Net's final validation gave it


class Description(BaseModel):
    """Everything but the weights."""

    trainer: str
    network: str | None = None  # what builds it; None if only the trainer's own code can
    configuration: str
    mirror_axes: tuple[int, ...]
    plans: dict[str, Any]
    dataset_json: dict[str, Any]
    postprocessing: Any = None
    provenance: dict[str, Any] = {}
    facts: dict[str, FoldFacts] = {}  # by fold; bundles of earlier releases have none


@dataclass(frozen=True)
class Model:
    description: Description
    folds: Mapping[str, Mapping[str, Tensor]]

    def __post_init__(self) -> None:
        try:
            if len(self.configuration.patch_size) != 3 or self.configuration.previous_stage_name:
                name = self.description.configuration
                raise InputError(f"{name} is 2-D or a cascade. Use nnUNetv2_predict for this model.")
            check_plans_run_no_foreign_code(self.plans, self.configuration)
            labels_of(self.description.dataset_json)
            self.plans.get_label_manager(self.description.dataset_json)
        except (KeyError, TypeError, AttributeError, RuntimeError, AssertionError) as error:
            raise InputError(f"The model's plans or dataset.json are damaged ({error!r}).") from None

    @cached_property
    def plans(self) -> PlansManager:
        return PlansManager(self.description.plans)

    @cached_property
    def configuration(self) -> ConfigurationManager:
        return self.plans.get_configuration(self.description.configuration)

    @cached_property
    def fingerprint(self) -> str:
        """The same for a results folder and its bundle."""
        digest = hashlib.sha256(json.dumps(self.configuration.configuration, sort_keys=True).encode())
        for _, weights in sorted(self.folds.items()):
            for _, tensor in sorted(weights.items()):
                digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()

    def facts(self, fold: str) -> FoldFacts:
        return self.description.facts.get(fold, FoldFacts())

    @property
    def accepts_missing_channels(self) -> bool:
        """Whether every fold has learnt that a channel which is zero throughout is absent."""
        return all(self.facts(fold).channel_dropout > 0 for fold in self.folds)

    @property
    def cautions(self) -> list[str]:
        """Why the model's masks are doubtful, if they are."""
        return [f"fold {fold} {caution}" for fold in self.folds for caution in self.facts(fold).cautions]

    @property
    def input_channels(self) -> int:
        return determine_num_input_channels(self.plans, self.configuration, self.description.dataset_json)

    @cached_property
    def network_name(self) -> str | None:
        """A registered network or FROM_PLANS; None if only the trainer can build it."""
        named = self.description.network or network_of_trainer(self.description.trainer)
        return named or getattr(self._trainer(), "network_without_trainer", lambda: None)()

    def network(self, fold: str) -> nn.Module:
        """One fold's network on the CPU, in evaluation mode."""
        outputs = self.plans.get_label_manager(self.description.dataset_json).num_segmentation_heads
        sizes = (self.input_channels, outputs)
        if self.network_name is not None:
            network = build_network(
                self.network_name,
                self.configuration,
                *sizes,
                deep_supervision=False,
                absent_channels=self.facts(fold).channel_dropout > 0,
            )
        else:
            build = self._trainer().build_network_architecture
            network = build_as_a_trainer_does(
                build, self.plans, self.configuration, *sizes, deep_supervision=False
            )
        try:
            network.load_state_dict(self.folds[fold])
        except RuntimeError as error:
            raise InputError(
                f"The weights of fold {fold} do not fit the model's plans: {str(error)[:300]}"
            ) from None
        return network.eval().requires_grad_(False)

    def _trainer(self) -> Any:
        return find_trainer(
            self.description.trainer,
            f"The model's trainer, {self.description.trainer}, is not installed. "
            "If you trust its code, name it with --module.",
        )


def chosen_folds(available: Sequence[str], wanted: Sequence[str | int] | None) -> list[str]:
    """As in nnU-Net, the fold "all" joins no ensemble unless it is asked for."""
    if not wanted:
        return [fold for fold in sorted(available) if fold != "all"] or list(available)
    if missing := [str(fold) for fold in wanted if str(fold) not in available]:
        raise InputError(
            f"The model has no finished fold {', '.join(missing)}. It has: {', '.join(sorted(available))}."
        )
    return sorted(set(map(str, wanted)))
