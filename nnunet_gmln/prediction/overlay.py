"""A picture of a mask on its scan, for a quick look."""

from pathlib import Path

import numpy as np
from matplotlib.image import imsave

from nnunet_gmln.files import atomic
from nnunet_gmln.prediction.segmenter import Segmentation
from nnunet_gmln.scans.overlay import draw_overlay, fullest_slice, upright


def write_overlay(segmentation: Segmentation, path: Path) -> None:
    """The axial slice with the most foreground, once for each channel, side by side."""
    scan, orientation = segmentation.scan, segmentation.orientation
    mask, pixel_mm = upright(segmentation.mask, scan.grid.oriented(orientation) if orientation else scan.grid)
    level = fullest_slice(mask)
    panels = [
        draw_overlay(upright(channel, scan.grid)[0][level], mask[level], pixel_mm)
        for channel in scan.channels
    ]
    with atomic(path) as draft:
        imsave(draft, np.hstack(panels))
