import numpy as np
import pytest
from scipy import stats

from nnunet_gmln.comparison import statistics
from nnunet_gmln.comparison.statistics import by_patient, holm, paired_differences
from nnunet_gmln.comparison.verdicts import GaffkeBound, Verdict, judge, patients_needed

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


def summarise(gaps, patients):
    return paired_differences([by_patient(column, patients) for column in gaps.T])


def verdicts(studies, *, together=False, margin=1):
    """Of [studies, patients]. `together` makes them the methods of one study."""
    pairs = list(zip(studies, paired_differences(studies), strict=True))
    groups = [pairs] if together else [[pair] for pair in pairs]
    return [each.verdict for group in groups for each in judge(*zip(*group, strict=True), margin, 100)]


def with_failures(patients, rate, size, *, shift=0, lucky=0, studies=300):
    """N(shift, 1), but a share `rate` of the patients lose `size`, and a share `lucky` gain it."""
    random = np.random.default_rng(patients)
    fate = random.random((studies, patients))
    return (random.normal(shift, 1, fate.shape) - size * (fate < rate) + size * (fate > 1 - lucky)).clip(
        -100, 100
    )


def share(found, test):
    return np.mean([test(each) for each in found])


@pytest.mark.parametrize("patients", [10, 40])
def test_no_difference_is_rarely_found(fewer_resamples, patients):
    found = summarise(*simulate(0, patients))
    assert 0.025 < share(found, lambda each: each.p < 0.05) < 0.075
    assert 0.92 < share(found, lambda each: each.low < 0 < each.high) < 0.98


def test_counting_scans_as_patients_would_find_too_much(fewer_resamples):
    gaps, _ = simulate(0)
    assert share(summarise(gaps, list(map(str, range(len(gaps))))), lambda each: each.p < 0.05) > 0.12


@pytest.mark.parametrize("effect", [3, -3])
def test_a_known_difference_is_found(fewer_resamples, effect):
    found = summarise(*simulate(effect))
    assert share(found, lambda each: each.mean) == pytest.approx(effect, abs=0.06)
    assert share(found, lambda each: each.low < effect < each.high) > 0.92
    assert share(found, lambda each: each.p < 0.05) > 0.98


@pytest.mark.parametrize(
    ("patients", "rate", "size"),
    [
        *((count, 0.02, 50) for count in (10, 40, 100, 250, 1251)),
        (40, 0.1, 95),
        (250, 0.03, 95),
        (250, 0.2, 10),
    ],
)
def test_a_loss_of_the_margin_is_rarely_accepted(patients, rate, size):
    studies = with_failures(
        patients, rate, size, shift=rate * size - 1, studies=300 if patients < 999 else 150
    )
    assert np.mean([GaffkeBound(gains, 100).p(-1) < 0.05 for gains in studies]) <= 0.05


def test_a_lead_that_rare_failures_cancel_is_not_better(fewer_resamples):
    found = verdicts(with_failures(20, 0.08, 75, shift=5))
    assert found.count(Verdict.BETTER) + found.count(Verdict.NOT_WORSE) <= 0.05 * len(found)


@pytest.mark.parametrize("model", [{"rate": 0.02, "shift": 1}, {"rate": 0.02, "lucky": 0.02}, {"rate": 0}])
def test_no_difference_is_not_worse_in_a_large_study(model):
    studies = with_failures(1251, size=50, studies=150, **model)
    assert np.mean([GaffkeBound(gains, 100).p(-1) < 0.05 for gains in studies]) >= 0.9


def test_each_verdict(fewer_resamples):
    studies = with_failures(900, 0, 0, studies=5) + np.array([[3], [0], [-0.3], [-0.95], [-3]])
    assert verdicts(studies, together=True) == ["better", "not worse", "not worse", "undecided", "worse"]
    assert verdicts(np.full((1, 9), -90.0)) == verdicts(np.full((1, 9), 90.0)) == ["undecided"]


@pytest.mark.parametrize("methods", [1, 32, 200])
def test_a_large_loss_in_ten_patients_is_worse_among_any_number_of_methods(fewer_resamples, methods):
    studies = with_failures(10, 0, 0, studies=methods)
    studies[0] = -np.linspace(5, 90, 10)
    assert verdicts(studies, together=True)[0] == Verdict.WORSE


def test_favourable_verdicts_are_corrected_among_the_methods():
    equal, lost = np.zeros(320), np.full(320, -5.0)  # 0.99 ** 320 is 0.04
    assert verdicts([equal]) == ["not worse"]
    assert verdicts([equal, lost], together=True) == ["undecided", "worse"]
    assert verdicts([equal, -lost], together=True) == ["not worse", "better"]


@pytest.mark.parametrize(("mean", "spread"), [(8, 4), (0.5, 6), (-3, 8)])
def test_the_patients_needed_would_mostly_decide(fewer_resamples, mean, spread):
    pilot = stats.norm.ppf((np.arange(30) + 0.5) / 30, mean, spread)
    needed = patients_needed(pilot, 1, 100, 0.05)
    found = verdicts(np.random.default_rng(0).choice(pilot, (150, needed)))
    assert 0.7 < 1 - found.count(Verdict.UNDECIDED) / len(found) < 0.95
    assert patients_needed(pilot - mean - 1, 1, 100, 0.05) is None


def test_gaffkes_bound_is_its_definition_and_for_two_values_that_of_clopper_and_pearson():
    random = np.random.default_rng(3)
    gains = random.standard_t(2, 25).round()
    means = random.dirichlet(np.ones(26), 100_000) @ np.append(gains, -100)
    assert GaffkeBound(gains, 100).lower(0.05) == pytest.approx(np.quantile(means, 0.05), rel=0.02)
    for failures in (0, 7, 300):
        exact = stats.binomtest(failures, 300, alternative="less").proportion_ci().high
        bound = GaffkeBound(-100.0 * (np.arange(300) < failures), 100)
        assert bound.lower(0.05) == pytest.approx(-100 * exact, abs=1e-5)


def test_agrees_with_scipy():
    gaps = np.random.default_rng(2).exponential(2, 300).round(1) - 1.8
    few, many = paired_differences([gaps[:11], gaps])
    assert few.p == stats.permutation_test((gaps[:11],), np.mean, permutation_type="samples").pvalue
    interval = stats.bootstrap((gaps,), np.mean, method="percentile", random_state=0).confidence_interval
    assert (many.low, many.high) == pytest.approx(interval, abs=0.015)
    assert many.p == pytest.approx(stats.ttest_1samp(gaps, 0).pvalue, abs=0.02)


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])
    assert holm([0.6, 0.7]) == [1, 1] and holm([]) == []


def test_each_patient_counts_once_and_undefined_cases_do_not_count():
    gaps = by_patient(np.array([1, 2, 6, np.nan, 9, np.nan]), list("aaabcc"))
    assert gaps.tolist() == [3, 9]
    alone, nobody = paired_differences([gaps[:1], gaps[:0]])
    assert np.isnan(alone.low) and alone.p == 1 and np.isnan(nobody.mean)
