"""The trainer behind our own recipe, whose defaults depend on a run's length and on the release that began it."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from nnunet_gmln.plans_templates.recipe import DEFAULTS_VERSION, Recipe
from nnunet_gmln.results import safeguards
from nnunet_gmln.results.fold import Fold
from nnunet_gmln.results.folder import RunFolder
from nnunet_gmln.trainers.fast import FastTrainer
from nnunet_gmln.trainers.optimisers import Schedule

_FIRST_DEFAULTS = Recipe(
    optimizer="muon", learning_rate=2e-3, weight_decay=0.05, schedule="poly", warmup_fraction=0.05
)
_CHANGED_SINCE = {
    "schedule": "trapezoid",
    "muon_momentum": 0.9,
    "muon_min_side": 2,
    "muon_gradient_norm": 0.5,
    "initial_weights": "tuned",
    "training_heads": True,
}
_STEPS_OF_THE_DEFAULT_RATE, _LARGEST_RAISE = 3000, 2.5


def rate_for_length(rate: float, steps: int) -> float:
    """A short run must move its weights as far in fewer steps, and they move like a random walk."""
    factor = min(_LARGEST_RAISE, (_STEPS_OF_THE_DEFAULT_RATE / steps) ** 0.5)
    return float(f"{rate * factor:.2g}") if factor > 1 else rate


class TunedTrainer(FastTrainer):
    recipe_name = "Muon for nnU-Net's number of steps"
    default_recipe: ClassVar[Recipe] = _FIRST_DEFAULTS.updated(_CHANGED_SINCE)

    initial_lr: float
    _continues = False

    def initialize(self) -> None:
        if not self._continues:  # a cross-validation must not mix recipes
            others = (fold for fold in RunFolder(self._fold.path.parent).folds() if fold != self._fold)
            self._keep_defaults_of([fold for fold in others if fold.checkpoints])
        if "build_network_architecture" in self._overrides and "initial_weights" not in self._given:
            self.recipe = self.recipe.updated({"initial_weights": "as_built"})  # it may have loaded weights
        super().initialize()

    def _resume(self, load: Callable[[Any], None], filename_or_checkpoint: Any) -> None:
        self._continues = True
        if not self.was_initialized and self._fold.checkpoints:
            self._keep_defaults_of([self._fold])
        super()._resume(load, filename_or_checkpoint)

    def _keep_defaults_of(self, folds: Sequence[Fold]) -> None:
        if folds and safeguards.defaults_version(folds[0]) < DEFAULTS_VERSION:
            self._defaults_version = 1
            kept = _CHANGED_SINCE.keys() - self._given.keys()
            self.recipe = self.recipe.updated(_FIRST_DEFAULTS.model_dump(include=kept))
            self.print_to_log_file(
                f"{folds[0].path.name} was begun by an earlier release, whose default recipe this run keeps. "
                "For today's, train with plans of another name."
            )

    def settle_recipe(self) -> None:
        """Raises the default rate of a short run from scratch. A rate that anyone has set stays."""
        is_default = "learning_rate" not in self._given and self.initial_lr is self._planned.learning_rate
        is_ours = (self.optimizer, self.lr_scheduler) == self._recipes_optimiser
        is_tuned = self.recipe.optimizer == "muon" and self._defaults_version == DEFAULTS_VERSION
        if is_default and is_ours and is_tuned and not self._pretrained:
            self.initial_lr = rate_for_length(
                self.initial_lr, self.num_epochs * self.num_iterations_per_epoch
            )
            assert isinstance(self.lr_scheduler, Schedule)
            self.lr_scheduler.recipe = self._follow_attributes()
