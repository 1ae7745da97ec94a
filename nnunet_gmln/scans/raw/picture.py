"""A picture by which to judge the registration and the brain's outline."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from scipy import ndimage

from nnunet_gmln.files import atomic
from nnunet_gmln.scans.overlay import COLOURS

_OUTLINE, _EDGES = COLOURS[2], COLOURS[5]
_SIDES = ("RL", "RL", "RL", "AP")  # at the left and right of each view
_PANEL_INCHES = 3


@dataclass(frozen=True)
class Picture:
    """Two axial views, a coronal and a sagittal one of each channel. The first channel is the anchor."""

    views: Mapping[str, list[np.ndarray]]
    brain: list[np.ndarray] | None

    @classmethod
    def of(cls, heads: Mapping[str, np.ndarray], brain: np.ndarray | None) -> Self:
        """For arrays in LPS order."""
        return cls(
            {name: _views(head) for name, head in heads.items()}, None if brain is None else _views(brain)
        )

    def write(self, path: Path) -> None:
        from matplotlib.figure import Figure

        anchor, anchor_views = next(iter(self.views.items()))
        figure = Figure(
            (len(_SIDES) * _PANEL_INCHES, len(self.views) * _PANEL_INCHES + 0.4), facecolor="black"
        )
        panels = figure.subplots(len(self.views), len(_SIDES), squeeze=False)
        figure.subplots_adjust(0, 0.4 / figure.get_figheight(), 1, 1, 0.02, 0.02)
        for row, (name, views) in zip(panels, self.views.items(), strict=True):
            window = np.quantile(views[0], (0.01, 0.99))
            for index, (panel, view) in enumerate(zip(row, views, strict=True)):
                panel.set_axis_off()
                panel.imshow(view, "gray", vmin=window[0], vmax=window[1])
                if self.brain and self.brain[index].any():
                    panel.contour(self.brain[index], [0.5], colors=_OUTLINE, linewidths=0.8)
                if name != anchor:
                    panel.plot(
                        *_edges(anchor_views[index])[::-1], ",", color=_EDGES, scalex=False, scaley=False
                    )
                marks = ((0.02, 0.94, name), (0.02, 0.5, _SIDES[index][0]), (0.95, 0.5, _SIDES[index][1]))
                for x, y, text in marks:
                    panel.text(x, y, text, color="white", transform=panel.transAxes, parse_math=False)
        if self.brain:
            figure.text(0.01, 0.01, "The brain's outline: all outside it is removed.", color=_OUTLINE)
        if len(self.views) > 1:
            legend = f"Edges of {anchor}: they should follow each channel's anatomy."
            figure.text(0.5, 0.01, legend, color=_EDGES, parse_math=False)
        with atomic(path) as draft:
            figure.savefig(draft, format="png", dpi=90, pil_kwargs={"compress_level": 1})


def _views(voxels: np.ndarray) -> list[np.ndarray]:
    """As radiologists view them. The sagittal one is off the middle, so that it shows no profile of the face."""
    height, depth, width = voxels.shape
    views = (
        voxels[height * 3 // 5],
        voxels[height * 2 // 5],
        voxels[::-1, depth // 2],
        voxels[::-1, :, width // 3],
    )
    return [view.copy() for view in views]


def _edges(view: np.ndarray) -> tuple[np.ndarray, ...]:
    """Where the slope is steep and at its steepest."""
    smooth = ndimage.gaussian_filter(np.minimum(view, np.quantile(view, 0.9)), 1.5)
    slope, convex = np.hypot(*np.gradient(smooth)), ndimage.laplace(smooth) > 0
    return np.nonzero(convex & ~ndimage.minimum_filter(convex, 2) & (slope > np.quantile(slope, 0.6)))
