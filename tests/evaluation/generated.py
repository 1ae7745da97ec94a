"""Pairs of label maps built from balls and boxes. official_values.csv holds the official scorers' values."""

import random

import numpy as np

_SHAPE = (72, 56, 48)
_CUBIC = (1.0, 1.0, 1.0)


def ball(value, centre, radius):
    offsets = (axis - at for axis, at in zip(np.ogrid[tuple(map(slice, _SHAPE))], centre, strict=True))
    return value, sum(offset**2 for offset in offsets) <= radius**2


def box(value, *ends):
    return value, tuple(map(slice, ends[::2], ends[1::2]))


def painted(*shapes):
    labels = np.zeros(_SHAPE, np.uint8)
    for value, where in shapes:
        labels[where] = value
    return labels


def tumour(centre, radii=(11, 7, 4), values=(2, 3, 1)):
    return [ball(value, centre, radius) for value, radius in zip(values, radii, strict=True)]


def scattered(seed, values, count=14):
    """Lesions of many sizes, of which the prediction moves, misses, splits and invents some."""
    draw = random.Random(seed).random  # the one method whose sequence Python keeps
    true, predicted = [], []
    for _ in range(count):
        centre, radius = [int(draw() * size) for size in _SHAPE], 1 + 8 * draw() ** 3
        moved = [at + int(draw() * 4) - 1 for at in centre]
        layers = [value for value in values if draw() < 0.7]
        for depth, value in enumerate(layers):
            size = radius * (1 - depth / len(layers))
            true += [ball(value, centre, size)] * (draw() < 0.85)
            predicted += [ball(value, moved, size * (0.7 + 0.7 * draw()))] * (draw() < 0.85)
        if draw() < 0.15:
            predicted.append(box(0, centre[0], centre[0] + 1, *(0, 99) * 2))
    return painted(*true), painted(*predicted)


def pairs():
    """By name: the reference, the prediction and their spacing, in NIfTI's axis order."""
    here, moved, no_et = (18, 20, 20), (19, 21, 20), {"radii": (11, 7), "values": (2, 1)}
    return {
        "anisotropic": (
            painted(*tumour(here), box(3, 50, 54, 8, 12, 8, 10), box(3, 50, 54, 40, 44, 30, 33)),
            painted(*tumour((20, 21, 22), (10, 6, 3)), ball(3, (64, 24, 40), 2)),
            (0.5, 0.9, 2.5),
        ),
        "et_both_empty_far_blob": (
            painted(*tumour(here, **no_et)),
            painted(*tumour(moved, **no_et), ball(2, (60, 44, 36), 4), box(1, 60, 61, 5, 6, 5, 6)),
            _CUBIC,
        ),
        "et_missed": (painted(*tumour(here)), painted(*tumour(moved, **no_et)), _CUBIC),
        "et_only_predicted": (painted(*tumour(here, **no_et)), painted(*tumour(moved)), _CUBIC),
        "merged_by_dilation": (
            painted(
                *(box(3, x, x + 8, y, y + 8, 8, 16) for x, y in ((5, 8), (19, 8), (5, 36), (20, 36))),
            ),
            painted(
                box(3, 6, 13, 8, 16, 8, 17),
                box(3, 6, 27, 37, 43, 9, 15),
                box(3, 9, 14, 9, 14, 19, 23),
                box(3, 29, 33, 9, 14, 9, 14),
            ),
            _CUBIC,
        ),
        "small_lesions": (
            painted(
                *tumour(here),
                box(3, 0, 2, 55, 56, 47, 48),
                box(3, 45, 50, 5, 10, 5, 7),
                box(3, 45, 50, 25, 30, 5, 7),
                box(3, 50, 51, 25, 26, 5, 6),
                box(3, 60, 63, 44, 47, 36, 39),
            ),
            painted(*tumour(moved), box(3, 60, 64, 44, 47, 36, 39)),
            _CUBIC,
        ),
        "cavity_bridges_lesions": (
            painted(
                ball(4, (30, 26, 24), 13),
                box(2, 6, 12, 20, 33, 18, 30),
                box(2, 48, 55, 20, 32, 18, 30),
                box(1, 27, 33, 8, 15, 21, 27),
                box(1, 27, 34, 38, 44, 21, 27),
                box(3, 12, 19, 23, 30, 21, 28),
                box(3, 42, 48, 23, 29, 21, 28),
                box(3, 62, 68, 4, 10, 4, 10),
                ball(4, (62, 46, 38), 4),
            ),
            painted(
                ball(4, (31, 26, 24), 13),
                ball(2, (8, 48, 6), 3),
                box(2, 7, 13, 20, 33, 18, 30),
                box(2, 49, 55, 20, 32, 18, 30),
                box(1, 27, 33, 9, 16, 21, 27),
                box(1, 27, 34, 38, 45, 21, 27),
                box(3, 13, 20, 23, 30, 21, 28),
                box(3, 43, 49, 23, 29, 21, 27),
                box(3, 63, 68, 4, 10, 4, 11),
            ),
            _CUBIC,
        ),
        "barely_found": (
            painted(box(3, 2, 10, 2, 10, 2, 10), box(3, 20, 23, 2, 5, 2, 5), box(3, 30, 35, 2, 4, 2, 4)),
            painted(box(3, 9, 12, 9, 12, 2, 10), box(3, 20, 23, 2, 5, 2, 4), box(3, 34, 38, 3, 5, 2, 4)),
            _CUBIC,
        ),
        "only_small": (
            painted(box(3, 2, 4, 2, 4, 2, 4), box(3, 20, 22, 2, 4, 2, 4)),
            painted(box(3, 2, 4, 2, 4, 3, 5), box(3, 40, 46, 2, 8, 2, 8)),
            _CUBIC,
        ),
        "scattered": (*scattered(1, (2, 3, 1)), _CUBIC),
        "scattered_thick": (*scattered(2, (2, 3, 1), 24), (0.9, 0.5, 2.5)),
        "scattered_cavities": (*scattered(3, (2, 3, 1, 4), 24), (1.2, 1.2, 1.0)),
    }
