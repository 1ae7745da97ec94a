"""One HTML file that needs nothing else: no scripts, and every picture inside."""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.image import imsave

from nnunet_gmln.comparison.findings import Findings
from nnunet_gmln.comparison.report import figures, prose, tables
from nnunet_gmln.scans.overlay import label_colour


def html(findings: Findings, plots: Mapping[str, Sequence[figures.Plot]]) -> str:
    environment = Environment(
        loader=PackageLoader("nnunet_gmln.comparison.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"data_url": _data_url, "png": _png, "label_colour": label_colour}
    return environment.get_template("page.jinja").render(
        findings=findings,
        scope=prose.scope(findings),
        remarks=prose.remarks(findings),
        methods=prose.methods_paragraph(findings),
        tables=tables.Tables.of(findings),
        looks=figures.looks(findings),
        plots=plots,
        MISSING=tables.MISSING,
        VERDICT=tables.VERDICT,
    )


def _png(rgb: np.ndarray) -> bytes:
    content = io.BytesIO()
    imsave(content, rgb, format="png")
    return content.getvalue()


def _data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
