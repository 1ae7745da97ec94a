"""Catches masks that were read in the wrong edition's values, by how the two sides' labels overlap."""

from collections import Counter

import numpy as np

from nnunet_gmln.brats.editions import Edition, Tissue
from nnunet_gmln.errors import InputError

Confusion = Counter[tuple[int, int]]  # voxels by (reference value, predicted value)

# Dice, pooled over all cases.
_SOME_AGREEMENT, _CLEAR_AGREEMENT = 0.2, 0.5
_TIMES_BETTER = 2.5


def confusion(reference: np.ndarray, prediction: np.ndarray) -> Confusion:
    """For BraTS labels, which are below 16."""
    codes = reference.astype(np.uint8, copy=False) * np.uint8(16) + prediction.astype(np.uint8, copy=False)
    counts = np.bincount(codes[codes != 0])
    return Counter({divmod(code, 16): int(count) for code, count in enumerate(counts) if count})


def check_not_permuted(voxels: Confusion) -> None:
    """A poor model confuses two tissues one way; only a wrong convention makes labels trade places."""
    moved = {
        prediction: reference
        for reference, prediction in sorted(voxels)
        if reference and prediction and _lies_on(voxels, reference, prediction, rather_than=prediction)
    }
    if len(moved) >= 2:
        found = ", ".join(f"predicted {old} lies on reference {new}" for old, new in sorted(moved.items()))
        raise InputError(
            f"The two sides seem to number their labels differently: {found}. Name the predictions' "
            "convention with --prediction-edition, which also ends this check (nnU-Net's own BraTS "
            "converters use that of msd). If the references are permuted, add --relabel."
        )


def check_predicted_cavity(voxels: Confusion, edition: Edition) -> None:
    """Until 2021, 4 was enhancing tumour and there was no 3. Such masks fit an edition whose 4 is the cavity."""
    cavity = _doubtful_cavity({prediction for _, prediction in voxels}, edition)
    if cavity and _dice(voxels, cavity, cavity) < _CLEAR_AGREEMENT:
        raise InputError(
            f"The predictions hold {cavity} and no 3, as masks of 2017 to 2021 do, where {cavity} is enhancing "
            f"tumour. In {edition.name} it is the resection cavity. Say which it is: --prediction-edition 2021, "
            f"or --prediction-edition {edition.name}."
        )


def check_reference_cavity(voxels: Confusion, edition: Edition) -> None:
    cavity = _doubtful_cavity({reference for reference, _ in voxels}, edition)
    if cavity and _lies_on(voxels, cavity, edition.labels[Tissue.ENHANCING], rather_than=cavity):
        raise InputError(
            f"The references hold {cavity} and no 3, and the predicted enhancing tumour lies on that {cavity}. In "
            f"{edition.name} it is the resection cavity. Say which it is: --edition 2021, or --edition {edition.name}."
        )


def _doubtful_cavity(values: set[int], edition: Edition) -> int | None:
    cavity = edition.labels.get(Tissue.CAVITY)
    return cavity if cavity in values and edition.labels[Tissue.ENHANCING] not in values else None


def _lies_on(voxels: Confusion, reference: int, prediction: int, *, rather_than: int) -> bool:
    own = _dice(voxels, rather_than, rather_than)
    return _dice(voxels, reference, prediction) > max(_SOME_AGREEMENT, _TIMES_BETTER * own)


def _dice(voxels: Confusion, reference: int, prediction: int) -> float:
    sizes = sum(
        count * ((true == reference) + (said == prediction)) for (true, said), count in voxels.items()
    )
    return 2 * voxels[reference, prediction] / sizes if sizes else 0
