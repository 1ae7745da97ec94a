"""The findings as cells of text, shared by the terminal, Markdown, LaTeX and HTML."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_gmln.comparison.findings import Findings, Row
from nnunet_gmln.comparison.statistics import MIN_PATIENTS
from nnunet_gmln.durations import duration

MISSING = "-"


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def scope(findings: Findings) -> str:
    patients = len(set(findings.patients.values()))
    return (
        f"{findings.dataset}: {len(findings.patients)} cases of {patients} patients, each scored by the fold "
        f"that did not train on it. Protocol: {findings.protocol}."
    )


def method(findings: Findings) -> str:
    tests = sum(len(row.differences) for row in findings.rows)
    return (
        "Differences are paired by case, with a 95% bootstrap interval by patient. p is from a sign-flip test "
        f"by patient, Holm-corrected over all {tests} tests. Not worse: the interval excludes a loss of "
        f"{findings.margin:g} {findings.metric.unit.removesuffix('s' if findings.margin == 1 else '')} or more. "
        f"A verdict takes {MIN_PATIENTS} patients. +pp: post-processed, with thresholds from the other folds."
    )


def numbered_notes(findings: Findings) -> list[str]:
    return [f"({number}) {note}" for number, note in enumerate(_row_notes(findings), start=1)]


def all_tables(findings: Findings) -> list[Table]:
    return [*accuracy_tables(findings), cost_table(findings)]


def accuracy_tables(findings: Findings) -> list[Table]:
    header = ("Run", "Cases", "Mean", "Median", "Against", "Difference", "95% interval", "p", "Verdict")
    values = [row.values(findings.metric) for row in findings.rows]
    return [
        Table(
            f"{column}: {findings.metric.title}",
            header,
            [
                (
                    _marked(row, findings),
                    str(len(table)),
                    f"{table[:, index].mean():.2f}",
                    f"{np.median(table[:, index]):.2f}",
                    *_difference_cells(row, index, findings),
                )
                for row, table in zip(findings.rows, values, strict=True)
            ],
        )
        for index, column in enumerate(findings.columns)
    ]


def cost_table(findings: Findings) -> Table:
    header = (
        "Run",
        "Mean",
        "Parameters",
        "Steps",
        "Training a fold",
        "Training memory",
        "Time a case",
        "Device",
    )
    rows = [
        (
            _marked(row, findings),
            f"{row.values(findings.metric)[:, 0].mean():.2f}",
            _known(row.cost.parameters, lambda count: f"{count / 1e6:.2f} M"),
            _known(row.cost.steps, "{:,.0f}".format),
            _known(row.cost.training_seconds, duration),
            _known(row.cost.memory_bytes, lambda size: f"{size / 2**30:.2f} GiB"),
            _known(row.cost.seconds_per_case, duration),
            row.cost.device or MISSING,
        )
        for row in findings.rows
        if row.kind != "postprocessed"
    ]
    return Table(f"Cost beside {findings.metric.title}", header, rows)


def _difference_cells(row: Row, column: int, findings: Findings) -> tuple[str, ...]:
    if not (row.against and row.differences):
        return (MISSING,) * 5
    found = row.differences[column]
    return (
        row.against,
        f"{found.mean:+z.2f}",
        MISSING if math.isnan(found.low) else f"{found.low:+z.2f} to {found.high:+z.2f}",
        f"{found.p:.3f}" if found.p >= 0.001 else "<0.001",
        found.verdict(findings.margin, higher_is_better=findings.metric.higher_is_better),
    )


def _row_notes(findings: Findings) -> list[str]:
    return list(dict.fromkeys(note for row in findings.rows for note in row.notes))


def _marked(row: Row, findings: Findings) -> str:
    numbers = sorted({_row_notes(findings).index(note) + 1 for note in row.notes})
    return f"{row.name} ({', '.join(map(str, numbers))})" if numbers else row.name


def _known(value: float | None, show: Callable[[float], str]) -> str:
    return MISSING if value is None else show(value)
