"""The findings as CSV, Markdown and LaTeX."""

import re
from collections.abc import Iterable
from dataclasses import asdict

import numpy as np

from nnunet_gmln.comparison.findings import Findings, Row
from nnunet_gmln.comparison.report.prose import methods_paragraph, remarks, scope
from nnunet_gmln.comparison.report.tables import Table, Tables
from nnunet_gmln.files import csv_text

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"±": r"$\pm$"}
)


def blocks(findings: Findings) -> list[Table | str]:
    """What the terminal, Markdown and LaTeX show, in order."""
    tables = Tables.of(findings)
    return [*tables.main, scope(findings), *remarks(findings), *tables.details, methods_paragraph(findings)]


def summary_csv(findings: Findings) -> str:
    return csv_text(
        _summary_line(findings, row, index)
        for row in findings.rows
        for index in range(len(findings.endpoint.columns))
    )


def _summary_line(findings: Findings, row: Row, index: int) -> dict[str, object]:
    endpoint, values = findings.endpoint, row.values(findings.metric)[:, index]
    values = values[~np.isnan(values)]
    found = row.differences[index] if row.differences else None
    judged, cause = (row.judgement, row.cause) if index == endpoint.column else (None, None)
    return {
        "run": row.name,
        "region": endpoint.columns[index],
        "metric": endpoint.metric.key,
        "cases": len(values),
        "mean": float(values.mean()) if len(values) else None,
        "median": float(np.median(values)) if len(values) else None,
        "against": found and row.against and row.against.name,
        "difference": found and found.mean,
        "low": found and found.low,
        "high": found and found.high,
        "p_corrected": judged and judged.p,
        "margin": endpoint.margin,
        "verdict": judged and judged.verdict,
        **asdict(row.cost),
        "protocol": str(endpoint.protocol),
        "source": row.source,
        "notes": " ".join(row.notes),
        "sd": float(values.std(ddof=1)) if len(values) > 1 else None,
        "p": found and found.p,
        "at_worst": judged and endpoint.metric.sign * judged.least_gain,
        "patients_needed": judged and judged.patients_needed,
        "owed_to_recipe": cause and cause.control and (cause.recipe.mean if cause.recipe else 0),
        "owed_to_network": cause and cause.control and (cause.network.mean if cause.network else 0),
        "repeats": len(row.repeats),
    }


def cases_csv(findings: Findings) -> str:
    return csv_text(
        {"run": row.name, "fold": row.folds.get(case), "case": case, "patient": findings.patients[case]}
        | {"region": region, **values, "repeat": repeat.label}
        for row in findings.rows
        for repeat in row.repeats
        for case, scores in repeat.scores.items()
        for region, values in scores.items()
    )


def markdown(findings: Findings) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text).replace("\n", " ")

    def table_of(table: Table) -> str:
        header, *rows = (f"| {' | '.join(map(plain, cells))} |" for cells in (table.flat_header, *table.rows))
        return "\n".join(
            [f"### {plain(table.title)}\n", header, "|---" + "|--:" * (len(table.header) - 1) + "|", *rows]
        )

    return (
        "\n\n".join(plain(each) if isinstance(each, str) else table_of(each) for each in blocks(findings))
        + "\n"
    )


def latex(findings: Findings) -> str:
    parts = (
        each.translate(_LATEX) if isinstance(each, str) else _latex_table(each) for each in blocks(findings)
    )
    return "\n\n".join([r"% Needs \usepackage{booktabs,graphicx}.", *parts]) + "\n"


def _latex_table(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        escaped = (re.sub(r"(?<![^ (])-(?=\d)", "$-$", cell.translate(_LATEX)) for cell in cells)
        return " & ".join(escaped) + r" \\"

    spans, rules, column = [], "", 1
    for title, width in table.spans:
        spans.append(rf"\multicolumn{{{width}}}{{c}}{{{title.translate(_LATEX)}}}")
        rules += rf"\cmidrule(lr){{{column}-{column + width - 1}}}" * bool(title)
        column += width
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            r"\centering",
            rf"\caption{{{table.title.translate(_LATEX)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            r"\toprule",
            *([" & ".join(spans) + r" \\", rules] if spans else []),
            *(line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
    )
