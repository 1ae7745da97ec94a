"""Paired differences between two models. The unit is the patient, whose scans are not independent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

ALPHA = 0.05
RESAMPLES = 20_000

_BATCH = 1000
_SEED = 0


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float  # of the 95% interval; NaN for too few patients
    high: float
    p: float  # two-sided, and not corrected
    patients: int


def by_patient(differences: np.ndarray, patients: Sequence[str]) -> np.ndarray:
    """Each patient's mean over their cases, of which those with NaN do not count."""
    defined = ~np.isnan(differences)
    _, patient_of_case = np.unique(np.asarray(patients)[defined], return_inverse=True)
    return np.bincount(patient_of_case, differences[defined]) / np.bincount(patient_of_case)


def paired_differences(samples: Sequence[np.ndarray]) -> list[Difference]:
    """One for each sample of patients' differences. None depends on the others."""
    found = [Difference(math.nan, math.nan, math.nan, math.nan, 0)] * len(samples)
    for count in set(map(len, samples)) - {0}:  # samples of one size share the cost of resampling
        indices = [index for index, sample in enumerate(samples) if len(sample) == count]
        table = np.column_stack([samples[index] for index in indices])
        columns = np.vstack([table.mean(axis=0), _interval(table), _sign_flip_p(table)]).T.tolist()
        for index, (mean, low, high, p) in zip(indices, columns, strict=True):
            found[index] = Difference(mean, low, high, p, count)
    return found


def _interval(table: np.ndarray) -> np.ndarray:
    """Hesterberg's expanded percentile interval; the plain one is too narrow for few patients."""
    count, random = len(table), np.random.default_rng(_SEED)
    if count < 6:  # even the range of so few misses the mean in more than 5% of studies
        return np.full((2, table.shape[1]), math.nan)
    means = []
    for _ in range(RESAMPLES // _BATCH):
        draws = random.integers(count, size=(_BATCH, count)) + count * np.arange(_BATCH)[:, None]
        times_drawn = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)
        means.append(times_drawn @ table / count)
    tail = special.ndtr(math.sqrt(count / (count - 1)) * special.stdtrit(count - 1, ALPHA / 2))
    return np.quantile(np.concatenate(means), (tail, 1 - tail), axis=0)


def _sign_flip_p(table: np.ndarray) -> np.ndarray:
    """If the models are interchangeable, so is the sign of each patient's difference. Exact for few."""
    count, random = len(table), np.random.default_rng(_SEED + 1)
    observed = np.abs(table.sum(axis=0)) - 1e-12 * np.abs(table).sum(axis=0)  # so that rounding splits no tie

    def as_extreme(flips: np.ndarray) -> np.ndarray:
        return (np.abs((1.0 - 2 * flips) @ table) >= observed).sum(axis=0)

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
