"""Paired differences between two models. The unit is the patient, whose scans are not independent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from scipy import special

ALPHA = 0.05
RESAMPLES = 20_000
MIN_PATIENTS = 10  # for a verdict

_BATCH = 1000
_SEED = 0


class Verdict(StrEnum):
    BETTER = "better"
    NOT_WORSE = "not worse"
    WORSE = "worse"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float  # of the 95% interval; NaN for too few patients
    high: float
    p: float  # two-sided
    patients: int

    def verdict(self, margin: float, *, higher_is_better: bool = True) -> Verdict:
        """For a corrected p. A loss that is certain to lie within the margin is "not worse"."""
        gain, least = (self.mean, self.low) if higher_is_better else (-self.mean, -self.high)
        if self.patients < MIN_PATIENTS:
            return Verdict.UNDECIDED
        if self.p < ALPHA and least > 0:
            return Verdict.BETTER
        if least > -margin:
            return Verdict.NOT_WORSE
        return Verdict.WORSE if self.p < ALPHA and gain < 0 else Verdict.UNDECIDED


def paired_differences(differences: np.ndarray, patients: Sequence[str]) -> list[Difference]:
    """One for each column of [cases, columns]: the mean over cases, its interval and an uncorrected p."""
    _, patient_of_case, scans = np.unique(patients, return_inverse=True, return_counts=True)
    sums = np.zeros((len(scans), differences.shape[1]))
    np.add.at(sums, patient_of_case, differences)
    columns = zip(differences.mean(axis=0), *_interval(sums, scans), _sign_flip_p(sums), strict=True)
    return [
        Difference(float(m), float(low), float(high), float(p), len(scans)) for m, low, high, p in columns
    ]


def _interval(sums: np.ndarray, scans: np.ndarray) -> np.ndarray:
    """Hesterberg's expanded percentile interval; the plain one is too narrow for few patients."""
    count, random = len(sums), np.random.default_rng(_SEED)
    if count < 6:  # even the range of so few misses the mean in more than 5% of studies
        return np.full((2, sums.shape[1]), math.nan)
    means = []
    for _ in range(RESAMPLES // _BATCH):
        draws = random.integers(count, size=(_BATCH, count)) + count * np.arange(_BATCH)[:, None]
        times_drawn = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)
        means.append(times_drawn @ sums / (times_drawn @ scans)[:, None])
    tail = special.ndtr(math.sqrt(count / (count - 1)) * special.stdtrit(count - 1, ALPHA / 2))
    return np.quantile(np.concatenate(means), (tail, 1 - tail), axis=0)


def _sign_flip_p(sums: np.ndarray) -> np.ndarray:
    """If the models are interchangeable, so is the sign of each patient's difference. Exact for few."""
    count, random = len(sums), np.random.default_rng(_SEED + 1)
    observed = np.abs(sums.sum(axis=0)) - 1e-12 * np.abs(sums).sum(axis=0)  # so that rounding splits no tie

    def as_extreme(flips: np.ndarray) -> np.ndarray:
        return (np.abs((1.0 - 2 * flips) @ sums) >= observed).sum(axis=0)

    if 2**count <= RESAMPLES:
        return as_extreme(np.arange(2**count)[:, None] >> np.arange(count) & 1) / 2**count
    batches = (random.integers(2, size=(_BATCH, count), dtype=np.int8) for _ in range(RESAMPLES // _BATCH))
    return (1 + np.sum(list(map(as_extreme, batches)), axis=0)) / (1 + RESAMPLES)


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected so that the chance of any false finding among them is at most the level."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return list(map(float, np.minimum(corrected, 1)))
