"""Catches predictions whose labels are those of the reference in another order."""

from collections import Counter

import numpy as np

from nnunet_gmln.errors import InputError

Confusion = Counter[tuple[int, int]]  # voxels by (reference value, predicted value)

_AGREES, _DISAGREES = 0.5, 0.2  # Dice, pooled over all cases


def confusion(reference: np.ndarray, prediction: np.ndarray) -> Confusion:
    """For BraTS labels, which are below 16."""
    codes = reference.astype(np.uint8, copy=False) * np.uint8(16) + prediction.astype(np.uint8, copy=False)
    counts = np.bincount(codes[codes != 0])
    return Counter({divmod(code, 16): int(count) for code, count in enumerate(counts) if count})


def check_not_permuted(voxels: Confusion) -> None:
    """A poor model confuses two tissues one way; only a wrong convention makes labels trade places."""
    true: Counter[int] = Counter()
    predicted: Counter[int] = Counter()
    for (reference, prediction), count in voxels.items():
        true[reference] += count
        predicted[prediction] += count

    def dice(reference: int, prediction: int) -> float:
        return 2 * voxels[reference, prediction] / (true[reference] + predicted[prediction])

    moved = {
        prediction: reference
        for reference, prediction in sorted(voxels)
        if reference
        and prediction
        and dice(reference, prediction) > _AGREES
        and dice(prediction, prediction) < _DISAGREES
    }
    if len(moved) >= 2:
        found = ", ".join(f"predicted {old} lies on reference {new}" for old, new in sorted(moved.items()))
        raise InputError(
            f"The two sides seem to number their labels differently: {found}. Name the predictions' "
            "convention with --prediction-edition, which also ends this check (nnU-Net's own BraTS "
            "converters use that of msd). If the references are permuted, add --relabel."
        )
