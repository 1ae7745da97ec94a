"""Keeps half precision from changing a mask by more than is allowed.

A case is the mean of rounds: one fold and one batch of mirrors over all tiles. Each round in half precision
adds its share of the error, so a case whose regions are delicate gets fewer such rounds, or none.
"""

from math import hypot, inf

import torch
from torch import Tensor

FP32_TAKES_OVER = "Where half precision could change a mask, fp32 takes over."

_LARGEST_DICE_LOSS, _LARGEST_RISK = 0.005, 0.02
# In units of the type's epsilon. Near a decision, half of our networks' logits move by under 2, and a few by 30.
_REACH, _REACH_PER_TYPICAL_LOGIT = 6, 0.25
_FORECAST_WIDTH, _FORECAST_DRIFT, _FORECAST_DEVIATIONS = 16, 1.25, 3
_FAR = 30  # reaches. Further out, the exponential underflows, which is slow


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
        distances, sizes = self._distances(epsilons)
        near = (distances < _FORECAST_WIDTH).sum(1) * _FORECAST_DRIFT / _FORECAST_WIDTH
        return not _is_risky((near + _FORECAST_DEVIATIONS * near.sqrt()) / 2, sizes)

    def is_too_close_to_call(self) -> bool:
        """A voxel's chance of being on the wrong side is a half at the decision, and falls exponentially."""
        if not any(self._epsilons):
            return False
        distances, sizes = self._distances(self._epsilons)
        return _is_risky(distances.clamp_(max=_FAR).neg_().exp_().sum(1) / 2, sizes)

    def forget_half_precision(self, rounds: int) -> None:
        del self._sums[False]
        self._added -= rounds
        self._epsilons = [0.0] * len(self._epsilons)

    def _distances(self, epsilons: list[float]) -> tuple[Tensor, Tensor]:
        """For each region, how far each voxel is from a decision in units of the error's reach, and its size.

        A fold's rounded weights move its mirrors the same way. The errors of different folds are independent.
        """
        logits = self.mean().flatten(1)[:, self._inside.flatten()]
        scale = (_REACH_PER_TYPICAL_LOGIT * logits.abs().mean()).clamp(min=_REACH)
        reach = scale * hypot(*epsilons) / self._count
        if self._has_regions:
            return logits.abs().div_(reach), (logits > 0).sum(1)
        values, labels = logits.topk(2, 0)
        leads = ((values[0] - values[1]) / reach).expand(2, -1)
        return logits.fill_(inf).scatter_(0, labels, leads), labels[0].bincount(minlength=len(logits))


def _is_risky(expected_changes: Tensor, sizes: Tensor) -> bool:
    """By a Poisson count of the voxels that change sides. In a small or an empty region, one is too many."""
    too_many = (2 * _LARGEST_DICE_LOSS * sizes).floor() + 1
    return bool((torch.special.gammainc(too_many, expected_changes) > _LARGEST_RISK).any())
