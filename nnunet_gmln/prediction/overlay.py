"""A picture of a mask on its scan, for a quick look."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nnunet_gmln.prediction.intake import Admitted
from nnunet_gmln.prediction.segmentation import Segmentation
from nnunet_gmln.scans.overlay import draw_overlay, fullest_slice, label_colour, upright
from nnunet_gmln.scans.raw.resampling import resample

_PANEL_INCHES = 2.6


def write_overlay(
    path: Path, admitted: Admitted, result: Segmentation, channels: Sequence[str], labels: Mapping[int, str]
) -> None:
    """The axial slice with the most foreground, once for each channel, side by side."""
    scan, drawn = admitted.scan, result.labels
    mask, pixel_mm = upright(
        resample(drawn.voxels, drawn.grid, scan.grid) if admitted.raw else drawn.voxels, scan.grid
    )
    level, columns = fullest_slice(mask), min(len(labels), len(channels))
    legend_inches = 0.25 * -(-len(labels) // columns)
    size = (_PANEL_INCHES * len(channels), _PANEL_INCHES + 0.4 + legend_inches)
    figure = Figure(size, dpi=100, facecolor="black", layout="constrained")
    for index, axes in enumerate(figure.subplots(1, len(channels), squeeze=False)[0]):
        image = upright(scan.channels[index], scan.grid)[0][level]
        axes.imshow(draw_overlay(image, mask[level], pixel_mm), interpolation="nearest")
        axes.set_title(
            channels[index] + " (missing)" * (index in scan.absent), color="white", parse_math=False
        )
        for side, place in (("R", 0.03), ("L", 0.97)):
            axes.text(place, 0.5, side, color="white", ha="center", va="center", transform=axes.transAxes)
        axes.axis("off")
    patches = [Patch(color=label_colour(value), label=f"{value}: {name}") for value, name in labels.items()]
    legend = figure.legend(handles=patches, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set(color="white", parse_math=False)
    figure.savefig(path, bbox_inches="tight")
