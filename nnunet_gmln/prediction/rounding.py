"""Keeps half precision from changing a mask by more than is allowed.

A case is the mean of rounds: one fold and one batch of mirrors over all tiles. Each round in half precision
adds its share of the error, so a case whose regions are delicate gets fewer such rounds, or none.
"""

from math import hypot

import torch
from torch import Tensor

_LARGEST_DICE_LOSS = 0.005
# In units of the type's epsilon. Near a decision, our networks' logits move by 1 to 3, and in some cases by 4.
_REACH, _REACH_PER_TYPICAL_LOGIT = 6, 0.25
_FORECAST_WIDTH, _FORECAST_DRIFT, _FORECAST_DEVIATIONS = 16, 1.25, 3


class Rounds:
    """The logits of a case's rounds, of which each fold has `per_fold`. `inside` marks the voxels that count."""

    def __init__(self, folds: int, per_fold: int, inside: Tensor, *, has_regions: bool) -> None:
        self._count, self._inside, self._has_regions = folds * per_fold, inside, has_regions
        self._sums: dict[bool, Tensor] = {}  # by whether they are exact
        self._added = 0
        self._epsilons = [0.0] * folds

    def add(self, logits: Tensor, fold: int, dtype: torch.dtype) -> None:
        is_exact = dtype == torch.float32
        self._sums[is_exact] = logits + self._sums.get(is_exact, 0)
        self._added += 1
        self._epsilons[fold] += 0 if is_exact else torch.finfo(dtype).eps

    def mean(self) -> Tensor:
        return torch.as_tensor(sum(self._sums.values())).div_(self._added)

    def can_bear(self, fold: int, dtype: torch.dtype) -> bool:
        """Whether the mask will hardly be too close to call if the next round is in half precision.

        That is `dtype`, or bf16 while a trial may still replace single precision.

        Later rounds shuffle the voxels near a decision, so their number is forecast from a wider band.
        """
        if not self._added:
            return True
        epsilons = self._epsilons.copy()
        epsilons[fold] += torch.finfo(torch.bfloat16 if dtype == torch.float32 else dtype).eps
        near, allowed = self._undecided([_FORECAST_WIDTH * epsilon for epsilon in epsilons])
        expected = near * _FORECAST_DRIFT / _FORECAST_WIDTH
        return bool((expected + _FORECAST_DEVIATIONS * expected.sqrt() <= allowed).all())

    def is_too_close_to_call(self) -> bool:
        return any(self._epsilons) and bool(torch.gt(*self._undecided(self._epsilons)).any())

    def forget_half_precision(self, rounds: int) -> None:
        del self._sums[False]
        self._added -= rounds
        self._epsilons = [0.0] * len(self._epsilons)

    def _undecided(self, epsilons: list[float]) -> tuple[Tensor, Tensor]:
        """For each region, the voxels within the error's reach of a decision, and how many may be.

        A fold's rounded weights move its mirrors, and neighbouring voxels, the same way, so half of those
        voxels may change sides. The errors of different folds are independent.
        """
        logits = self.mean().flatten(1)[:, self._inside.flatten()]
        scale = (_REACH_PER_TYPICAL_LOGIT * logits.abs().mean()).clamp(min=_REACH)
        reach = scale * hypot(*epsilons) / self._count
        if self._has_regions:
            sizes, undecided = (logits > 0).sum(1), (logits.abs() < reach).sum(1)
        else:
            values, labels = logits.topk(2, 0)
            close = labels[:, values[0] - values[1] < reach].flatten()
            sizes, undecided = (voxels.bincount(minlength=len(logits)) for voxels in (labels[0], close))
        return undecided, 4 * _LARGEST_DICE_LOSS * sizes
