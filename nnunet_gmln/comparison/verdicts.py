"""The verdicts on the primary comparisons. Differences are gains here: higher is better.

A bootstrap cannot see a rare failure that the sample missed, so the favourable verdicts rest on Gaffke's bound, which
assumes only that no patient can lose more than the metric's span.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from scipy import optimize, special
from scipy.interpolate import BSpline

from nnunet_gmln.comparison.statistics import ALPHA, Difference, holm

MIN_PATIENTS = 10  # for a verdict
POWER = 0.8  # of a study with the patients that it would take

_SIZES = [int(f"{digits}{'0' * zeros}") for zeros in range(4) for digits in range(10, 100)]


class Verdict(StrEnum):
    BETTER = "better"
    NOT_WORSE = "not worse"
    WORSE = "worse"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    least_gain: float  # with 95% confidence, corrected
    p: float  # of no difference, corrected
    patients_needed: int | None = None  # None if it is decided, or if no study would do


class GaffkeBound:
    """The mean of the sample and one worst possible patient, under uniformly random weights.

    Its quantiles bound the true mean from below. Its density is the B-spline whose knots are those values.
    """

    def __init__(self, gains: np.ndarray, span: float) -> None:
        knots = np.sort(np.append(gains, -span))
        self._ends = float(knots[0]), float(knots[-1])
        self._integral = BSpline.basis_element(knots).antiderivative() if knots[0] < knots[-1] else None
        self._count = len(gains)

    def p(self, mean: float) -> float:
        """Of the hypothesis that the true mean is at most this."""
        low, high = self._ends
        if not (self._integral and low < mean < high):
            return float(mean >= high)
        return float(self._integral(mean)) * self._count / (high - low)

    def lower(self, level: float) -> float:
        low, high = self._ends
        return optimize.brentq(lambda mean: self.p(mean) - level, low, high, xtol=1e-6) if low < high else low


def judge(
    gains: Sequence[np.ndarray], differences: Sequence[Difference], margin: float, span: float
) -> list[Judgement]:
    """For each method, from its patients' gains and their summary.

    "Better" is Bonferroni-corrected and "not worse" Holm-corrected. "Worse" takes an interval wholly beyond the
    margin, and is not corrected: a loss should not get harder to see because more methods were tried.
    """
    bounds, level = [GaffkeBound(each, span) for each in gains], ALPHA / max(len(gains), 1)
    within_margin = holm([bound.p(-margin) for bound in bounds])
    corrected = holm([difference.p for difference in differences])
    judgements = []
    for own, difference, bound, p_within, p in zip(
        gains, differences, bounds, within_margin, corrected, strict=True
    ):
        least = max(bound.lower(level), -margin if p_within < ALPHA else -math.inf)
        if len(own) < MIN_PATIENTS:
            verdict = Verdict.UNDECIDED
        elif p_within < ALPHA:
            verdict = Verdict.BETTER if least > 0 else Verdict.NOT_WORSE
        else:
            verdict = Verdict.WORSE if difference.high < -margin else Verdict.UNDECIDED
        needed = patients_needed(own, margin, span, level) if verdict == Verdict.UNDECIDED else None
        judgements.append(Judgement(verdict, least, p, needed))
    return judgements


def patients_needed(gains: np.ndarray, margin: float, span: float, level: float) -> int | None:
    """For a verdict, if further patients are like these. To two digits, and None past 100,000."""
    sizes = np.array([size for size in _SIZES if size > len(gains)])
    room, spread = gains.mean() + margin, gains.std()
    unlucky = abs(room) - special.ndtri(POWER) * spread / np.sqrt(sizes)
    if room <= 0:
        suffices = unlucky > special.ndtri(1 - ALPHA / 2) * spread / np.sqrt(sizes)
    else:
        # The weighted sum of the patients is about normal. The worst one's weight, which is exponential, must beat it.
        mean, deviation = sizes * unlucky, np.sqrt(sizes * (spread**2 + room**2))
        worst = max(span - margin, 1e-3)
        beaten = (
            (deviation / worst) ** 2 / 2
            - mean / worst
            + special.log_ndtr(mean / deviation - deviation / worst)
        )
        suffices = special.ndtr(-mean / deviation) + np.exp(np.minimum(beaten, 0)) < level
    return int(sizes[suffices][0]) if suffices.any() else None
