"""Reads nnU-Net's checkpoints without running code from them."""

import pickle
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from nnunet_gmln.errors import InputError

OUR_KEY = "nnunet_gmln"
CHECKPOINT_FORMAT = 1

_REBUILD_SCALAR = np.float64().__reduce__()[0]
# Stock logs NumPy numbers, and NumPy 1 pickled them under another name.
_NUMPY_NUMBERS: list[Any] = [
    _REBUILD_SCALAR,
    (_REBUILD_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8")),
]


def allowing_numpy_numbers() -> AbstractContextManager[Any]:
    return torch.serialization.safe_globals(_NUMPY_NUMBERS)


def with_plain_numbers(content: Any) -> Any:
    """NumPy's numbers and arrays as Python's, which any version of it can load."""
    return tree_map_only((np.generic, np.ndarray), lambda number: number.tolist(), content)


def read_checkpoint(path: Path, *, mapped: bool = True) -> dict[str, Any]:
    """Mapped tensors are not read until they are used, so the optimiser's state costs nothing."""
    try:
        with allowing_numpy_numbers():
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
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
    if checkpoint.get(OUR_KEY, {}).get("format", CHECKPOINT_FORMAT) != CHECKPOINT_FORMAT:
        raise InputError(f"{path} was written by a newer nnunet-gmln. Upgrade to use it.")
    return checkpoint
