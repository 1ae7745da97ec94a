"""The findings as cells of text, shared by the terminal, Markdown, LaTeX and HTML."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import groupby

import numpy as np

from nnunet_gmln.comparison.findings import Findings, Repeat, Row, Training
from nnunet_gmln.comparison.statistics import Difference
from nnunet_gmln.durations import duration
from nnunet_gmln.evaluation.metrics import metrics_of
from nnunet_gmln.evaluation.protocols import MAIN_REGIONS

MISSING = "-"
VERDICT = "Verdict"


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    groups: Sequence[str] = ()  # a title over each column, shared by neighbours

    @property
    def flat_header(self) -> list[str]:
        groups = self.groups or [""] * len(self.header)
        return [f"{group} {title}".strip() for group, title in zip(groups, self.header, strict=True)]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """Each group's title and width."""
        return [(title, len(list(members))) for title, members in groupby(self.groups)]

    def without_empty_columns(self) -> "Table":
        kept = [index for index, cells in enumerate(zip(*self.rows, strict=True)) if set(cells) != {MISSING}]
        header, groups, *rows = (
            [line[index] for index in kept if line] for line in (self.header, self.groups, *self.rows)
        )
        return Table(self.title, header, rows, groups)


@dataclass(frozen=True)
class Tables:
    """Those with nothing to show are left out."""

    main: list[Table]  # the one that papers print, the verdicts, their causes, and the seeds
    secondary: list[Table]
    cost: list[Table]
    facts: list[Table]

    @classmethod
    def of(cls, findings: Findings) -> "Tables":
        methods, derived = findings.methods, [row for row in findings.rows if row.kind != "method"]
        by_lesion = findings.metric.key.startswith("lesion_")
        main = [
            _paper_table(findings, methods, by_lesion),
            _verdicts(findings),
            _causes(findings),
            _seeds(findings),
        ]
        secondary = [
            _paper_table(findings, derived, by_lesion, "Ensembles and post-processing: "),
            *([_paper_table(findings, methods, not by_lesion)] if _has_lesions(findings) else []),
            *(_column(findings, index) for index in range(len(findings.endpoint.columns))),
        ]
        sections = main, secondary, [_cost(findings)], [_training(findings), _empty_masks(findings)]
        trimmed = ([table.without_empty_columns() for table in section] for section in sections)
        return cls(*([table for table in section if len(table.header) > 1] for section in trimmed))

    @property
    def details(self) -> list[Table]:
        return [*self.secondary, *self.cost, *self.facts]


def numbered_notes(findings: Findings) -> list[str]:
    return [f"({number}) {note}" for number, note in enumerate(_row_notes(findings), start=1)]


def empty_masks(findings: Findings) -> list[tuple[str, int, list[int]]]:
    """Of the reference and of each method: its name, its masks over all runs, and by region the empty ones."""
    regions = findings.endpoint.protocol.regions
    by_case = {
        case: scores for row in findings.rows for each in row.repeats for case, scores in each.scores.items()
    }
    sides = [("Reference", "reference_ml", list(by_case.values()))]
    sides += [
        (row.name, "prediction_ml", [scores for each in row.repeats for scores in each.scores.values()])
        for row in findings.methods
    ]
    return [
        (name, len(cases), [sum(not case[region][key] for case in cases) for region in regions])
        for name, key, cases in sides
    ]


def _has_lesions(findings: Findings) -> bool:
    return "lesion_dice" in metrics_of(findings.endpoint.protocol)


def _paper_table(findings: Findings, rows: Sequence[Row], by_lesion: bool, prefix: str = "") -> Table:
    every, known = list(findings.endpoint.protocol.regions), metrics_of(findings.endpoint.protocol)
    regions = MAIN_REGIONS if set(MAIN_REGIONS) <= set(every) else every
    metrics = [known["lesion_" * by_lesion + key] for key in ("dice", "hd95")]
    cells = [
        (
            _marked(row, findings),
            *(
                _mean_and_sd(row.by_region(metric)[:, every.index(name)])
                for metric in metrics
                for name in regions
            ),
            _millions(row.cost.parameters),
            _known(row.cost.training_seconds, duration),
            _known(row.cost.seconds_per_case, duration),
        )
        for row in rows
    ]
    titles = [
        replace(metric, name=name).title for metric, name in zip(metrics, ("Dice", "HD95"), strict=True)
    ]
    return Table(
        f"{prefix}{'Lesion-wise ' * by_lesion}Dice and HD95, as mean ± standard deviation over the cases",
        ("Method", *regions, *regions, "Parameters", "Training a fold", "Time a case"),
        cells,
        ("", *(title for title in titles for _ in regions), "", "", ""),
    )


def _verdicts(findings: Findings) -> Table:
    endpoint = findings.endpoint
    rows = [
        (
            _marked(row, findings),
            row.against.name,
            *_difference_cells(row.differences[endpoint.column]),
            _p(judged.p),
            _known(endpoint.metric.sign * judged.least_gain, "{:+z.2f}".format),
            judged.verdict,
            _known(judged.patients_needed, "about {:,}".format),
        )
        for row in findings.methods
        if (judged := row.judgement) and row.against
    ]
    header = ("Method", "Against", "Difference", "95% interval", "p", "At worst", VERDICT, "Patients needed")
    return Table(f"Verdicts. {endpoint.title}, with a margin of {endpoint.margin:g}", header, rows)


def _causes(findings: Findings) -> Table:
    def part(found: Difference | None) -> str:
        if found is None:
            return "the same"
        mean, interval = _difference_cells(found)
        return mean if interval == MISSING else f"{mean} ({interval})"

    rows = [
        (
            row.name,
            part(cause.recipe),
            part(cause.network),
            MISSING if cause.control in (row, row.against) else cause.control.name,
        )
        for row in findings.methods
        if row.judgement and (cause := row.cause) and cause.control
    ]
    return Table("What each difference is owed to", ("Method", "Recipe", "Network", "Control"), rows)


def _seeds(findings: Findings) -> Table:
    def mean(repeat: Repeat, cases: Sequence[str]) -> float:
        return findings.mean(Row("", "method", [repeat], ""), cases)

    rows = []
    for row in findings.methods:
        cases = [case for case in row.cases if all(case in repeat.scores for repeat in row.repeats)]
        if len(row.repeats) > 1 and cases:
            means = [mean(repeat, cases) for repeat in row.repeats]
            each = ", ".join(f"{value:.2f}" for value in means)
            rows.append((row.name, str(len(means)), str(len(cases)), _mean_and_sd(np.array(means), 2), each))
    header = ("Method", "Runs", "Cases", "Mean ± SD", "Each run")
    return Table(f"Spread between runs. {findings.endpoint.title}", header, rows)


def _column(findings: Findings, index: int) -> Table:
    rows = []
    for row in findings.rows:
        values = _defined(row.values(findings.metric)[:, index])
        found = row.differences[index] if row.differences else None
        compared = (
            (row.against.name, *_difference_cells(found), _p(found.p)) if row.against and found else None
        )
        averages = (f"{how(values):.2f}" if len(values) else MISSING for how in (np.mean, np.median))
        rows.append((_marked(row, findings), str(len(values)), *averages, *(compared or (MISSING,) * 4)))
    header = ("Method", "Cases", "Mean", "Median", "Against", "Difference", "95% interval", "Uncorrected p")
    has_values = any(cells[2] != MISSING for cells in rows)
    return Table(replace(findings.endpoint, column=index).title, header, rows if has_values else ())


def _cost(findings: Findings) -> Table:
    header = ("Method", "Parameters", "Steps", "Training a fold", "Training memory", "Time a case", "Device")
    rows = [
        (
            _marked(row, findings),
            _millions(row.cost.parameters),
            _known(row.cost.steps, "{:,.0f}".format),
            _known(row.cost.training_seconds, duration),
            _known(row.cost.memory_bytes, lambda size: f"{size / 2**30:.2f} GiB"),
            _known(row.cost.seconds_per_case, duration),
            row.cost.device or MISSING,
        )
        for row in findings.rows
        if row.kind != "postprocessed"
    ]
    return Table("Cost", header, rows)


def _training(findings: Findings) -> Table:
    """The versions are too long for a cell, and stand in the methods paragraph."""
    names = [field.name for field in fields(Training) if field.name != "versions"]
    rows = [
        (row.name, *(asdict(row.training)[name] or MISSING for name in names)) for row in findings.methods
    ]
    return Table("Training", ("Method", *map(str.capitalize, names)), rows)


def _empty_masks(findings: Findings) -> Table:
    rows = [(name, str(total), *map(str, counts)) for name, total, counts in empty_masks(findings)]
    return Table("Empty masks", ("Method", "Of", *findings.endpoint.protocol.regions), rows)


def _difference_cells(found: Difference) -> tuple[str, str]:
    interval = MISSING if math.isnan(found.low) else f"{found.low:+z.2f} to {found.high:+z.2f}"
    return _known(found.mean, "{:+z.2f}".format), interval


def _p(value: float) -> str:
    return "<0.001" if value < 0.001 else _known(value, "{:.3f}".format)


def _mean_and_sd(values: np.ndarray, digits: int = 1) -> str:
    values = _defined(values)
    spread = f" ± {values.std(ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{values.mean():.{digits}f}{spread}" if len(values) else MISSING


def _defined(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def _row_notes(findings: Findings) -> list[str]:
    return list(dict.fromkeys(note for row in findings.rows for note in row.notes))


def _marked(row: Row, findings: Findings) -> str:
    numbers = sorted({_row_notes(findings).index(note) + 1 for note in row.notes})
    return f"{row.name} ({', '.join(map(str, numbers))})" if numbers else row.name


def _millions(count: float | None) -> str:
    return _known(count, lambda known: f"{known / 1e6:.2f} M")


def _known(value: float | None, show: Callable[[float], str]) -> str:
    return MISSING if value is None or math.isnan(value) else show(value)
