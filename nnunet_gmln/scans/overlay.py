"""One slice of a scan with a mask drawn on it."""

import numpy as np

from nnunet_gmln.scans.grid import Grid

# Okabe and Ito's, which colour-blind readers tell apart.
COLOURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#d55e00", "#56b4e9", "#f0e442", "#999999")
_OPACITY = 0.6
_PIXELS = 256  # along the longer side


def label_colour(label: int) -> str:
    return COLOURS[(label - 1) % len(COLOURS)]


def upright(voxels: np.ndarray, grid: Grid) -> tuple[np.ndarray, tuple[float, float]]:
    """Axial slices as radiologists view them (nose up, patient's left on the right), and a pixel's mm."""
    target = grid.oriented("LPS")
    return grid.reorder(voxels, target), (target.spacing[1], target.spacing[0])


def fullest_slice(mask: np.ndarray) -> int:
    """Along the first axis; the middle one if the mask is empty."""
    return int(np.count_nonzero(mask, axis=(1, 2)).argmax()) if mask.any() else len(mask) // 2


def draw_overlay(image: np.ndarray, mask: np.ndarray, pixel_mm: tuple[float, float]) -> np.ndarray:
    """2-D arrays in, [height, width, RGB] bytes with square pixels out."""
    inside = image[image != 0]
    low, high = np.percentile(inside, (0.5, 99.5)) if inside.size else (0, 1)
    low = min(low, 0)
    picture = np.repeat(np.clip((image - low) / (high - low or 1), 0, 1)[..., None] * 255.0, 3, axis=-1)
    for label in np.unique(mask[mask != 0]):
        colour = np.array(list(bytes.fromhex(label_colour(int(label))[1:])))
        picture[mask == label] += _OPACITY * (colour - picture[mask == label])
    extent = np.multiply(mask.shape, pixel_mm)
    rows, columns = (
        np.arange(pixels) * size // pixels
        for size, pixels in zip(mask.shape, np.ceil(extent / extent.max() * _PIXELS).astype(int), strict=True)
    )
    return picture[np.ix_(rows, columns)].round().astype(np.uint8)
