"""Reads nnU-Net's checkpoints without running code from them."""

import math
import pickle
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.recipe import PLANS_KEY, Recipe
from nnunet_gmln.results.basis import Setup, setup_of
from nnunet_gmln.results.fold import Fold, is_intact

OUR_KEY = "nnunet_gmln"
CHECKPOINT_FORMAT = 1

_SKIPPED_SHARE = 0.05
_SKIPS_TO_FIND_A_LOSS_SCALE = 20  # fp16 halves it from 65,536 at each overflow

_REBUILD_SCALAR = np.float64().__reduce__()[0]
# Stock logs NumPy numbers, which NumPy 1 and 2 pickle under different names.
_NUMPY_NUMBERS: list[Any] = [
    *((_REBUILD_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8")),
]


def allowing_numpy_numbers() -> AbstractContextManager[Any]:
    return torch.serialization.safe_globals(_NUMPY_NUMBERS)


def with_plain_numbers(content: Any) -> Any:
    """NumPy's numbers and arrays as Python's, which any version of it can load."""
    return tree_map_only((np.generic, np.ndarray), lambda number: number.tolist(), content)


def read_checkpoint(path: Path, *, mapped: bool = True, verified: bool = True) -> dict[str, Any]:
    """Mapped tensors take no memory until they are used. Whoever uses none need not have them verified."""
    if verified and not is_intact(path):
        raise InputError(f"{path} is cut short, damaged or not a checkpoint.")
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


def setup_in(checkpoint: Mapping[str, Any]) -> Setup | None:
    """nnU-Net stores the plans and dataset.json that it trained with in each checkpoint."""
    arguments = checkpoint["init_args"]
    if not {"plans", "configuration", "dataset_json"} <= arguments.keys():
        return None
    return setup_of(arguments["plans"], arguments["configuration"], arguments["dataset_json"])


def skips_too_many(skipped: int, steps: int, *, scales_its_loss: bool) -> bool:
    return skipped > _SKIPPED_SHARE * steps + _SKIPS_TO_FIND_A_LOSS_SCALE * scales_its_loss


def cautions(checkpoint: Mapping[str, Any], fold: Fold | None = None) -> list[str]:
    """Why these weights are doubtful. Each phrase has the fold as its subject."""
    if progress := checkpoint.get(OUR_KEY, {}).get("progress"):
        skipped, steps = (
            progress["skipped_steps"],
            progress.get("steps") or _steps_by_recipe(checkpoint, fold),
        )
        if skips_too_many(skipped, steps, scales_its_loss=bool(checkpoint.get("grad_scaler_state"))):
            return [f"skipped {skipped} of its {steps} training steps, whose loss or gradient was not finite"]
    elif (losses := checkpoint.get("logging", {}).get("train_losses")) and not math.isfinite(losses[-1]):
        return ["ended with a training loss that was not finite"]
    return []


def _steps_by_recipe(checkpoint: Mapping[str, Any], fold: Fold | None) -> int:
    """Earlier releases did not count them."""
    planned = checkpoint["init_args"].get("plans", {}).get(PLANS_KEY, {}).get("training", {})
    known = (fold and fold.budget()[1], planned.get("steps_per_epoch"), Recipe().steps_per_epoch)
    per_epoch = next(steps for steps in known if isinstance(steps, int))
    return checkpoint["current_epoch"] * per_epoch + len(checkpoint[OUR_KEY]["progress"]["epoch_losses"])
