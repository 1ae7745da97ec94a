import numpy as np
import pytest
from scipy import stats

from nnunet_gmln.comparison import statistics
from nnunet_gmln.comparison.statistics import Difference, Verdict, holm, paired_differences

STUDIES = 600


@pytest.fixture
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 2000)


def simulate(effect, patients=40, scans=3):
    """Each column is a study. A patient's scans mostly share one difference, with heavy tails."""
    random = np.random.default_rng(1)
    own = np.repeat(np.arange(patients), random.integers(1, scans + 1, patients))
    gaps = (
        effect
        + 2 * random.standard_t(5, (patients, STUDIES))[own]
        + random.normal(0, 0.5, (len(own), STUDIES))
    )
    return gaps, list(map(str, own))


def share(found, test):
    return np.mean([test(each) for each in found])


@pytest.mark.parametrize("patients", [10, 40])
def test_no_difference_is_rarely_found(fewer_resamples, patients):
    found = paired_differences(*simulate(0, patients))
    assert 0.025 < share(found, lambda each: each.p < 0.05) < 0.075
    assert 0.92 < share(found, lambda each: each.low < 0 < each.high) < 0.98


def test_counting_scans_as_patients_would_find_too_much(fewer_resamples):
    gaps, _ = simulate(0)
    assert (
        share(paired_differences(gaps, list(map(str, range(len(gaps))))), lambda each: each.p < 0.05) > 0.12
    )


@pytest.mark.parametrize(("effect", "verdict"), [(3, Verdict.BETTER), (-3, Verdict.WORSE)])
def test_a_known_difference_is_found(fewer_resamples, effect, verdict):
    found = paired_differences(*simulate(effect))
    assert share(found, lambda each: each.mean) == pytest.approx(effect, abs=0.06)
    assert share(found, lambda each: each.low < effect < each.high) > 0.92
    assert share(found, lambda each: each.verdict(1) == verdict) > 0.98
    assert not share(found, lambda each: each.verdict(1, higher_is_better=False) == verdict)


def test_a_loss_of_the_margin_is_rarely_called_not_worse(fewer_resamples):
    assert share(paired_differences(*simulate(-1)), lambda each: each.verdict(1) == Verdict.NOT_WORSE) < 0.05
    assert (
        share(paired_differences(*simulate(0, 200)), lambda each: each.verdict(1) == Verdict.NOT_WORSE) > 0.93
    )


def test_agrees_with_scipy():
    gaps = np.random.default_rng(2).exponential(2, 300).round(1) - 1.8
    (few,) = paired_differences(gaps[:11, None], list("abcdefghijk"))
    assert few.p == stats.permutation_test((gaps[:11],), np.mean, permutation_type="samples").pvalue
    (many,) = paired_differences(gaps[:, None], list(map(str, range(300))))
    interval = stats.bootstrap((gaps,), np.mean, method="percentile", random_state=0).confidence_interval
    assert (many.low, many.high) == pytest.approx(interval, abs=0.015)
    assert many.p == pytest.approx(stats.ttest_1samp(gaps, 0).pvalue, abs=0.02)


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])
    assert holm([0.6, 0.7]) == [1, 1] and holm([]) == []


def test_verdicts_at_the_edges():
    assert Difference(-0.3, -0.5, -0.1, 0.001, 99).verdict(1) == Verdict.NOT_WORSE
    assert Difference(5, 4, 6, 0.004, 9).verdict(1) == Verdict.UNDECIDED
    (alone,) = paired_differences(np.ones((2, 1)), ["a", "a"])
    assert np.isnan(alone.low) and alone.p == 1
