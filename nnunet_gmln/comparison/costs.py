"""What each fold cost, from the files that its training left."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, median
from typing import Any, Self

from nnunet_gmln.comparison.cache import Cache
from nnunet_gmln.comparison.findings import Cost, Curve
from nnunet_gmln.errors import InputError
from nnunet_gmln.results import logs
from nnunet_gmln.results.fold import Fold

# Stock's U-Net stores each weight under up to four names.
_NOT_A_PARAMETER = re.compile(
    r"decoder\.encoder\.|\.all_modules\.|running_mean$|running_var$|num_batches_tracked$"
)


@dataclass(frozen=True)
class FoldCost:
    parameters: int | None
    steps: int | None
    curve: Curve | None
    memory_bytes: int | None
    device: str | None
    measured_seconds: Sequence[float]  # by crossval, of each validation case
    logged_seconds: Sequence[float]
    cautions: Sequence[str]  # why its weights are doubtful

    @classmethod
    def of(cls, fold: Fold, cache: Cache) -> Self:
        stored = checkpoint_facts(fold, cache)
        planned, per_epoch = fold.budget()
        epochs = stored.get("epochs") or planned
        return cls(
            stored.get("parameters"),
            epochs * per_epoch if epochs and per_epoch else None,
            Curve(stored["seconds"], stored["pseudo_dice"]) if stored.get("seconds") else None,
            *fold.cost(),
            fold.seconds_per_case(),
            logs.seconds_between_cases(fold),
            [f"Fold {fold.name} {caution}" for caution in stored.get("cautions", ())],
        )


def run_cost(folds: Sequence[FoldCost], *, measured: bool) -> Cost:
    cases = [time for fold in folds for time in (fold.measured_seconds if measured else fold.logged_seconds)]
    return Cost(
        _of_known(max, (fold.parameters for fold in folds)),
        _of_known(fmean, (fold.steps for fold in folds)),
        _of_known(fmean, (fold.curve.seconds[-1] for fold in folds if fold.curve)),
        _of_known(max, (fold.memory_bytes for fold in folds)),
        _of_known(median, cases),  # the first case also pays for warming up
        _devices(fold.device for fold in folds),
    )


def ensemble_cost(members: Sequence[Cost]) -> Cost:
    def combined(how: Callable[[list[float]], float], field: str) -> float | None:
        values = [getattr(member, field) for member in members]
        return None if None in values else how(values)

    return Cost(
        combined(sum, "parameters"),
        combined(sum, "steps"),
        combined(sum, "training_seconds"),
        combined(max, "memory_bytes"),
        combined(sum, "seconds_per_case"),
        _devices(member.device for member in members),
    )


def count_parameters(weights: Mapping[str, Any]) -> int:
    tensors = (tensor for name, tensor in weights.items() if not _NOT_A_PARAMETER.search(name))
    return sum({tensor.data_ptr(): tensor.numel() for tensor in tensors}.values())


def checkpoint_facts(fold: Fold, cache: Cache) -> dict[str, Any]:
    """Empty without a final checkpoint that can be read."""
    path, key = fold.final_checkpoint, f"checkpoint/{fold.path.parent.name}/{fold.path.name}"
    return cache.get(key, [path], lambda: _from_checkpoint(fold)) if path.is_file() else {}


def _from_checkpoint(fold: Fold) -> dict[str, Any]:
    from nnunet_gmln.results.checkpoints import cautions, read_checkpoint, setup_in

    try:
        checkpoint = read_checkpoint(fold.final_checkpoint, verified=False)
    except InputError:
        return {}  # The masks can still be scored.
    log = checkpoint.get("logging", {})
    keys = ("epoch_start_timestamps", "epoch_end_timestamps", "ema_fg_dice")
    epochs = list(zip(*(log.get(key, ()) for key in keys), strict=False))
    return {
        "parameters": count_parameters(checkpoint["network_weights"]),
        "cautions": cautions(checkpoint, fold),
        "setup": setup_in(checkpoint),
        "epochs": checkpoint.get("current_epoch"),
        # Summing epochs leaves out the time that an interrupted run lay idle.
        "seconds": list(accumulate(float(end - start) for start, end, _ in epochs)),
        "pseudo_dice": [float(dice) for *_, dice in epochs],
    }


def _of_known(how: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return how(known) if known else None


def _devices(names: Iterable[str | None]) -> str | None:
    return "; ".join(sorted({device for name in names if name for device in name.split("; ")})) or None
