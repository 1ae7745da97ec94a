"""Writes all files of a comparison."""

import re
from pathlib import Path

import matplotlib

from nnunet_gmln.comparison.findings import Findings
from nnunet_gmln.comparison.report import documents, figures, page
from nnunet_gmln.files import atomic, write_text

FIGURES = "report-figures"


def write_report(findings: Findings, output: Path) -> list[Path]:
    """The HTML page comes last. Figures of an earlier report that this one lacks are removed."""
    with matplotlib.rc_context(figures.STYLE):  # type: ignore[arg-type]
        plots = figures.all_plots(findings)
        texts = {
            output / "summary.csv": documents.summary_csv(findings),
            output / "cases.csv": documents.cases_csv(findings),
            output / "tables.md": documents.markdown(findings),
            output / "tables.tex": documents.latex(findings),
            output / "report.html": page.html(findings, plots),
        }
        drawn = {
            output
            / FIGURES
            / f"{kind}-{number}-{re.sub(r'[^a-z0-9]+', '-', plot.caption.lower()).strip('-')[:60]}.pdf": plot
            for kind, own in plots.items()
            for number, plot in enumerate(own, start=1)
        }
        for path, plot in drawn.items():
            with atomic(path) as draft:
                plot.write_pdf(draft)
    for kind in plots:
        for earlier in set((output / FIGURES).glob(f"{kind}-[0-9]*-*.pdf")) - drawn.keys():
            earlier.unlink()
    for path, text in texts.items():
        write_text(path, text)
    return [output / FIGURES, *texts]
