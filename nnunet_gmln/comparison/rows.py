"""Names the rows, and tests each against its baseline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnunet_gmln.comparison.findings import Endpoint, Row, comparable, with_mean
from nnunet_gmln.comparison.statistics import by_patient, paired_differences
from nnunet_gmln.comparison.verdicts import Verdict, judge
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.metrics import Metric

POSTPROCESSED = " +pp"
_LONGEST_DISTANCE = 374  # the largest of the protocols' penalties


def listed(folds: Sequence[int]) -> str:
    return f"fold{'s' * (len(folds) > 1)} {', '.join(map(str, sorted(folds)))}"


def rename(rows: Sequence[Row], renames: Mapping[str, str]) -> None:
    """A row that is made of others follows their names, unless it gets its own."""
    if unknown := renames.keys() - {row.name for row in rows}:
        known = ", ".join(row.name for row in rows)
        raise InputError(f"--rename: no row is called {min(unknown)!r}. The rows are {known}.")
    for row in rows:
        derived = "+".join(part.name for part in row.made_of) + POSTPROCESSED * (row.kind == "postprocessed")
        row.name = renames.get(row.name) or (derived if row.made_of else row.name)
    if twice := [name for name, count in Counter(row.name for row in rows).items() if count > 1]:
        raise InputError(f"Two rows would be called {twice[0]!r}.")


def add_differences(
    rows: Sequence[Row], endpoint: Endpoint, patients: Mapping[str, str], *, is_complete: bool
) -> None:
    """Also the methods' verdicts and causes. Without `is_complete`, the worst cases may be the missing ones."""
    metric = endpoint.metric

    def gaps(row: Row, baseline: Row, cases: Sequence[str]) -> list[np.ndarray]:
        """By column, each patient's difference."""
        ours, theirs = comparable(
            np.array([each.by_region(metric, cases) for each in (row, baseline)]), metric
        )
        return [
            by_patient(column, [patients[case] for case in cases]) for column in with_mean(ours - theirs).T
        ]

    samples = {}
    for row in rows:
        if row.against and (cases := _paired_cases(row, row.against)):
            samples[row] = gaps(row, row.against, cases)
    found = iter(paired_differences([sample for columns in samples.values() for sample in columns]))
    for row, columns in samples.items():
        row.differences = [next(found) for _ in columns]

    primary = [row for row in samples if row.kind == "method" and len(samples[row][endpoint.column])]
    gains = [metric.sign * samples[row][endpoint.column] for row in primary]
    judgements = judge(gains, paired_differences(gains), endpoint.margin, _span(rows, metric))
    for row, judgement in zip(primary, judgements, strict=True):
        assert row.against
        if row.is_doubtful or row.against.is_doubtful or not is_complete:
            judgement = replace(judgement, verdict=Verdict.UNDECIDED, least_gain=np.nan, patients_needed=None)
        row.judgement = judgement
        if not (row.cause and (control := row.cause.control)):
            continue
        if control is row:
            row.cause.recipe = row.differences[endpoint.column]
        elif control is row.against:
            row.cause.network = row.differences[endpoint.column]
        else:
            cases = row.shared_cases(row.against, control)
            parts = (gaps(control, row.against, cases), gaps(row, control, cases))
            row.cause.recipe, row.cause.network = paired_differences(
                [part[endpoint.column] for part in parts]
            )


def _paired_cases(row: Row, baseline: Row) -> list[str]:
    cases = row.shared_cases(baseline)
    if not cases:
        row.notes.append("No finished fold in common with its baseline, so there is no difference.")
    elif not len(cases) == len(row.cases) == len(baseline.cases):
        shared = listed(list({row.folds[case] for case in cases}))
        row.notes.append(
            f"The difference is over {shared} only, while each mean is over that row's own folds."
        )
    return cases


def _span(rows: Sequence[Row], metric: Metric) -> float:
    """The most that a patient can lose."""
    if metric.is_share:
        return 100
    return max(
        np.nanmax(row.by_region(metric), initial=_LONGEST_DISTANCE) for row in rows if row.kind == "method"
    )
