"""The report's plots, one small picture each, so that the page can wrap them to any width."""

import io
from collections.abc import Iterator, Sequence
from itertools import cycle, product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnunet_gmln.comparison.findings import EdgeWeights, Findings, Row
from nnunet_gmln.durations import time_unit
from nnunet_gmln.scans.overlay import COLOURS

Picture = tuple[str, bytes]  # caption and PNG

STYLE = {
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}
_INCHES, _DPI = (3.8, 3.0), 170
_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆"}
_COLOURS = ("#444444", *COLOURS[:6])
_MANY_CASES = 200


def looks(findings: Findings) -> dict[str, tuple[str, str, str]]:
    """By run or ensemble: its colour, its marker, and that marker as a character."""
    names = (row.name for row in findings.rows if row.kind != "postprocessed")
    styles = cycle(product(_MARKERS.items(), _COLOURS))
    return {name: (colour, *marker) for name, (marker, colour) in zip(names, styles, strict=False)}


def accuracy_against_cost(findings: Findings) -> Iterator[Picture]:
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
            accuracy = findings.row(name).values(findings.metric)[:, 0].mean()
            axes.plot(cost / size, accuracy, color=styles[name][0], marker=styles[name][1], markersize=8)
        axes.margins(0.12)
        axes.set_xlim(0, 1.1 * max(costs.values()) / size or 1)
        yield title, _png(axes)


def paired_cases(findings: Findings) -> Iterator[Picture]:
    metric, regions = findings.metric, list(findings.protocol.regions)
    for row in findings.rows:
        if row.kind == "postprocessed" or not (row.against and row.differences):
            continue
        baseline = findings.row(row.against)
        cases = row.shared_cases(baseline)
        theirs, ours = (each.values(metric, cases)[:, -len(regions) :] for each in (baseline, row))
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
        yield f"{row.name} against {baseline.name}", _png(axes)


def learning_curves(findings: Findings) -> Iterator[Picture]:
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
        yield title, _png(axes)


def edge_weights(edges: EdgeWeights) -> Picture:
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
    return f"{edges.run}, over {len(edges.weights)} validation cases", _png(axes)


def _axes(horizontal: str, vertical: str) -> Axes:
    axes = Figure(_INCHES, _DPI, layout="constrained").add_subplot()
    axes.set(xlabel=horizontal, ylabel=vertical)
    return axes


def _png(axes: Axes) -> bytes:
    assert isinstance(axes.figure, Figure)
    content = io.BytesIO()
    axes.figure.savefig(content, format="png")
    return content.getvalue()
