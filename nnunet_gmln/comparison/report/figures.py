"""The report's plots, one small picture each, so that the page can wrap them to any width."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from nnunet_gmln.comparison.findings import EdgeWeights, Example, Findings, Row
from nnunet_gmln.durations import time_unit
from nnunet_gmln.scans.overlay import COLOURS, label_colour

STYLE = {
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
}
_INCHES, _DPI = (3.8, 3.0), 170
_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆"}
_COLOURS = ("#444444", *COLOURS[:6])
_MANY_CASES = 200
_PICTURES_IN_A_ROW = 6


@dataclass(frozen=True)
class Plot:
    caption: str
    figure: Figure
    legend: Sequence[Line2D | Patch] = ()  # The page has one for several plots, but a file needs its own.

    def png(self) -> bytes:
        content = io.BytesIO()
        self.figure.savefig(content, format="png")
        return content.getvalue()

    def write_pdf(self, path: Path) -> None:
        if self.legend:
            self.figure.legend(handles=self.legend, loc="center left", bbox_to_anchor=(1, 0.5))
        self.figure.savefig(path, format="pdf", bbox_inches="tight", metadata={"CreationDate": None})


def all_plots(findings: Findings) -> dict[str, list[Plot]]:
    return {
        "differences": list(differences(findings)),
        "cost": list(accuracy_against_cost(findings)),
        "cases": list(paired_cases(findings)),
        "learning": list(learning_curves(findings)),
        "example": [example(each, findings) for each in findings.examples],
        "modalities": list(map(edge_weights, findings.edges)),
    }


def looks(findings: Findings) -> dict[str, tuple[str, str, str]]:
    """By method or ensemble: its colour, its marker, and that marker as a character."""
    names = (row.name for row in findings.rows if row.kind != "postprocessed")
    styles = cycle(product(_MARKERS.items(), _COLOURS))
    return {name: (colour, *marker) for name, (marker, colour) in zip(names, styles, strict=False)}


def differences(findings: Findings) -> Iterator[Plot]:
    endpoint, styles = findings.endpoint, looks(findings)
    if not (rows := [row for row in findings.methods if row.judgement]):
        return
    axes = _axes(f"Difference in {endpoint.metric.title}", "", (2 * _INCHES[0], 0.9 + 0.3 * len(rows)))
    for height, row in enumerate(rows):
        found, (colour, marker, _) = row.differences[endpoint.column], styles[row.name]
        assert row.judgement
        worst = endpoint.metric.sign * row.judgement.least_gain
        axes.plot([worst, found.mean], [height] * 2, color=colour, linestyle=":", marker="|", markevery=[0])
        axes.plot([found.low, found.high], [height] * 2, color=colour, linewidth=2)
        axes.plot(found.mean, height, color=colour, marker=marker)
    axes.axvline(0, color="#999999", linewidth=0.8, zorder=0)
    axes.axvline(
        -endpoint.metric.sign * endpoint.margin, color="#999999", linewidth=0.8, linestyle="--", zorder=0
    )
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    yield _plot("Against the baseline", axes)


def accuracy_against_cost(findings: Findings) -> Iterator[Plot]:
    styles = looks(findings)
    for field, title, fixed_unit in (
        ("parameters", "Parameters", ("millions", 1e6)),
        ("training_seconds", "Training time a fold", None),
        ("memory_bytes", "Training memory", ("GiB", 2**30)),
        ("seconds_per_case", "Time a case", None),
    ):
        costs = {
            name: cost for name in styles if (cost := getattr(findings.row(name).cost, field)) is not None
        }
        if not costs:
            continue
        unit, size = fixed_unit or time_unit(max(costs.values()))
        axes = _axes(f"{title} ({unit})", findings.metric.title)
        for name, cost in costs.items():
            accuracy = findings.mean(findings.row(name))
            axes.plot(cost / size, accuracy, color=styles[name][0], marker=styles[name][1], markersize=8)
        axes.margins(0.12)
        axes.set_xlim(0, 1.1 * max(costs.values()) / size or 1)
        yield _plot(title, axes, _legend(findings, list(costs)))


def paired_cases(findings: Findings) -> Iterator[Plot]:
    metric, regions = findings.metric, list(findings.endpoint.protocol.regions)
    for row in findings.rows:
        if row.kind == "postprocessed" or not (row.against and row.differences):
            continue
        baseline = row.against
        cases = row.shared_cases(baseline)
        theirs, ours = (each.by_region(metric, cases) for each in (baseline, row))
        axes = _axes(f"{baseline.name}: {metric.title}", row.name)
        size, alpha = (4, 0.4) if len(cases) > _MANY_CASES else (16, 0.75)
        points = [
            axes.scatter(x, y, size, colour, alpha=alpha, linewidths=0)
            for x, y, colour in zip(theirs.T, ours.T, cycle(COLOURS))
        ]
        both = (*axes.get_xlim(), *axes.get_ylim())
        ends = min(both), max(both)
        axes.plot(ends, ends, color="#999999", linewidth=0.8, zorder=0)
        axes.set(xlim=ends, ylim=ends)
        if 1 < len(regions) <= len(COLOURS):
            columns = 3 if max(map(len, regions)) < 10 else 2
            axes.figure.legend(
                points,
                regions,
                markerscale=(20 / size) ** 0.5,
                handletextpad=0,
                loc="outside upper center",
                ncols=columns,
            )
        yield _plot(f"{row.name} against {baseline.name}", axes)


def learning_curves(findings: Findings) -> Iterator[Plot]:
    rows: Sequence[Row] = [row for row in findings.rows if any(curve.seconds for curve in row.curves)]
    if not rows:
        return
    styles = looks(findings)
    unit, size = time_unit(max(max(curve.seconds, default=0) for row in rows for curve in row.curves))
    for title, by_time in (("Against wall time", True), ("Against epochs", False)):
        axes = _axes(f"Training time ({unit})" if by_time else "Epoch", "Pseudo Dice (%)")
        for row in rows:
            colour, marker, _ = styles[row.name]
            for curve in row.curves:
                along = np.divide(curve.seconds, size) if by_time else np.arange(len(curve.seconds)) + 1
                dice = np.multiply(curve.pseudo_dice, 100)
                axes.plot(along, dice, color=colour, marker=marker, markevery=[-1], markersize=4, linewidth=1)
        axes.set_xlim(left=0)
        axes.locator_params(axis="x", integer=not by_time)
        yield _plot(title, axes, _legend(findings, [row.name for row in rows]))


def example(shown: Example, findings: Findings) -> Plot:
    columns = min(len(shown.pictures), _PICTURES_IN_A_ROW)
    rows = -(-len(shown.pictures) // columns)
    figure = Figure((1.7 * columns, 2.2 * rows), _DPI, layout="constrained")
    for index, (caption, rgb) in enumerate(shown.pictures, start=1):
        axes = figure.add_subplot(rows, columns, index, frame_on=False, xticks=[], yticks=[], xlabel=caption)
        axes.imshow(rgb, interpolation="none")
    legend = [Patch(color=label_colour(label), label=name) for label, name in findings.label_names.items()]
    return Plot(shown.title, figure, legend)


def edge_weights(edges: EdgeWeights) -> Plot:
    by_channel, count = edges.weights.mean(axis=0), len(edges.modalities)
    means = by_channel.mean(axis=-1)
    reach = max(np.abs(means - 1 / count).max(), 0.05)
    axes = _axes("Source", "Target")
    axes.imshow(means, cmap="RdBu_r", vmin=1 / count - 2 * reach, vmax=1 / count + 2 * reach, aspect="auto")
    axes.set_xticks(range(count), edges.modalities)
    axes.set_yticks(range(count), edges.modalities)
    for (target, source), mean in np.ndenumerate(means):
        spread = by_channel[target, source]
        axes.text(source, target, f"{mean:.2f}", ha="center", va="bottom")
        axes.text(
            source, target, f"\n\n{spread.min():.2f}-{spread.max():.2f}", ha="center", va="center", size=7
        )
    return _plot(f"{edges.row.name}, fold {edges.fold}, over {len(edges.weights)} validation cases", axes)


def _axes(horizontal: str, vertical: str, inches: tuple[float, float] = _INCHES) -> Axes:
    axes = Figure(inches, _DPI, layout="constrained").add_subplot()
    axes.set(xlabel=horizontal, ylabel=vertical)
    return axes


def _plot(caption: str, axes: Axes, legend: Sequence[Line2D] = ()) -> Plot:
    assert isinstance(axes.figure, Figure)
    return Plot(caption, axes.figure, legend)


def _legend(findings: Findings, names: Sequence[str]) -> list[Line2D]:
    styles = looks(findings)
    return [
        Line2D([], [], color=styles[name][0], marker=styles[name][1], linestyle="", label=name)
        for name in names
    ]
