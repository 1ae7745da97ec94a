"""Reads nnU-Net's checkpoints without running code from them."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_gmln.errors import InputError

_REBUILD_SCALAR = np.float64().__reduce__()[0]
# Stock logs NumPy numbers, and NumPy 1 pickled them under another name.
_NUMPY_NUMBERS: list[Any] = [
    _REBUILD_SCALAR,
    (_REBUILD_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8")),
]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Tensors are mapped, not read, so the optimiser's state costs nothing."""
    try:
        with torch.serialization.safe_globals(_NUMPY_NUMBERS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than weights and numbers, and loading it could run code."
        ) from None
    except (RuntimeError, EOFError, ValueError, OSError) as error:
        raise InputError(
            f"{path} is cut short or is not a checkpoint ({str(error).split('.')[0]})."
        ) from None
    if (
        not isinstance(checkpoint, dict)
        or not {"network_weights", "trainer_name", "init_args"} <= checkpoint.keys()
    ):
        raise InputError(f"{path} is not an nnU-Net checkpoint.")
    return checkpoint
