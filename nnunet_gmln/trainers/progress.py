"""Where a run stands, and whether it is still learning."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import nan
from statistics import fmean

from nnunet_gmln.errors import InputError
from nnunet_gmln.results.checkpoints import skips_too_many

_WINDOW = 50  # half of it is more than fp16 skips while it finds its loss scale
_STEPS_TO_JUDGE = 1000  # before that, a run may still make up for a bad start


class TrainingDiverged(InputError):
    pass


@dataclass
class Progress:
    """Saved in every checkpoint, so a run can also resume in the middle of an epoch."""

    seed: int = field(default_factory=lambda: secrets.randbits(63))
    epoch_losses: list[float | None] = field(default_factory=list)  # None for a skipped step
    recent_skips: list[bool] = field(default_factory=list)
    skipped_steps: int = 0
    steps: int = 0

    @property
    def epoch_loss(self) -> float:
        return fmean([loss for loss in self.epoch_losses if loss is not None] or [nan])

    def record(self, losses: Sequence[float], skips: Sequence[bool]) -> None:
        self.epoch_losses += [None if skipped else loss for loss, skipped in zip(losses, skips, strict=True)]
        self.recent_skips = [*self.recent_skips, *skips][-_WINDOW:]
        self.skipped_steps += sum(skips)
        self.steps += len(skips)

    def check_learning(self, *, finished: bool, scales_its_loss: bool) -> None:
        skips, steps = sum(self.recent_skips), len(self.recent_skips)
        is_stuck = 2 * skips > (steps if finished else _WINDOW)
        if not is_stuck:
            skips, steps = self.skipped_steps, self.steps
        is_due = finished or steps >= _STEPS_TO_JUDGE
        if is_stuck or (is_due and skips_too_many(skips, steps, scales_its_loss=scales_its_loss)):
            raise TrainingDiverged(
                f"Training stopped: the loss or its gradient was not finite in {skips} of the last {steps} steps. "
                "No final checkpoint was written. Check the data for NaN, or start anew with a lower learning_rate."
            )
