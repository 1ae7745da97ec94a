"""The findings as CSV, Markdown and LaTeX."""

import re
from dataclasses import asdict

import numpy as np

from nnunet_gmln.comparison.findings import Findings
from nnunet_gmln.comparison.report.tables import all_tables, method, numbered_notes, scope
from nnunet_gmln.files import csv_text

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


def summary_csv(findings: Findings) -> str:
    lines, metric = [], findings.metric
    for row in findings.rows:
        for index, (column, values) in enumerate(zip(findings.columns, row.values(metric).T, strict=True)):
            found = row.differences[index] if row.differences else None
            lines.append(
                {
                    "run": row.name,
                    "region": column,
                    "metric": metric.key,
                    "cases": len(values),
                    "mean": float(values.mean()),
                    "median": float(np.median(values)),
                    "against": found and row.against,
                    "difference": found and found.mean,
                    "low": found and found.low,
                    "high": found and found.high,
                    "p_corrected": found and found.p,
                    "margin": findings.margin,
                    "verdict": found
                    and found.verdict(findings.margin, higher_is_better=metric.higher_is_better),
                    **asdict(row.cost),
                    "protocol": str(findings.protocol),
                    "source": row.source,
                    "notes": " ".join(row.notes),
                }
            )
    return csv_text(lines)


def cases_csv(findings: Findings) -> str:
    return csv_text(
        {"run": row.name, "fold": row.folds[case], "case": case, "patient": findings.patients[case]}
        | {"region": region, **values}
        for row in findings.rows
        for case, scores in row.scores.items()
        for region, values in scores.items()
    )


def markdown(findings: Findings) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text).replace("\n", " ")

    blocks = [plain(scope(findings))]
    for table in all_tables(findings):
        header, *rows = (f"| {' | '.join(map(plain, cells))} |" for cells in (table.header, *table.rows))
        rule = "|---" + "|--:" * (len(table.header) - 1) + "|"
        blocks += [f"### {plain(table.title)}", "\n".join([header, rule, *rows])]
    return "\n\n".join([*blocks, *map(plain, remarks(findings))]) + "\n"


def latex(findings: Findings) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for table in all_tables(findings):
        header, *rows = (
            " & ".join(cell.translate(_LATEX) for cell in cells) + r" \\"
            for cells in (table.header, *table.rows)
        )
        lines += [
            r"\begin{table}[htbp]",
            rf"\caption{{{table.title.translate(_LATEX)}}}",
            rf"\resizebox{{\linewidth}}{{!}}{{\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
            "",
        ]
    paragraphs = (text.translate(_LATEX) for text in (scope(findings), *remarks(findings)))
    return "\n".join(lines) + "\n" + "\n\n".join(paragraphs) + "\n"


def remarks(findings: Findings) -> list[str]:
    return [*numbered_notes(findings), *findings.notes, method(findings)]
