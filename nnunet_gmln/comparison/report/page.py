"""One HTML file that needs nothing else: no scripts, and every picture inside."""

import base64
import io

import matplotlib
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.image import imsave

from nnunet_gmln.comparison.findings import Findings
from nnunet_gmln.comparison.report import figures, tables
from nnunet_gmln.scans.overlay import label_colour


def html(findings: Findings) -> str:
    environment = Environment(
        loader=PackageLoader("nnunet_gmln.comparison.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"data_url": _data_url, "png": _png, "label_colour": label_colour}
    with matplotlib.rc_context(figures.STYLE):  # type: ignore[arg-type]
        return environment.get_template("page.jinja").render(
            findings=findings,
            scope=tables.scope(findings),
            method=tables.method(findings),
            notes=[*tables.numbered_notes(findings), *findings.notes],
            accuracy=tables.accuracy_tables(findings),
            cost=tables.cost_table(findings),
            looks=figures.looks(findings),
            against_cost=list(figures.accuracy_against_cost(findings)),
            paired=list(figures.paired_cases(findings)),
            curves=list(figures.learning_curves(findings)),
            edges=list(map(figures.edge_weights, findings.edges)),
        )


def _png(rgb: np.ndarray) -> bytes:
    content = io.BytesIO()
    imsave(content, rgb, format="png")
    return content.getvalue()


def _data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
