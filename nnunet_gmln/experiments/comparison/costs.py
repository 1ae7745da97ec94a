"""What each fold cost, from the files that its training left."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any, Self

from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.findings import Cost, Curve
from nnunet_gmln.experiments.comparison.cache import Cache
from nnunet_gmln.experiments.crossval.fold_state import FINAL_CHECKPOINT, training_logs
from nnunet_gmln.experiments.crossval.measuring import COST_FILE, TIMING_FILE
from nnunet_gmln.files import read_json
from nnunet_gmln.trainers.fold_folder import RECIPE_FILE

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

    @classmethod
    def of(cls, fold: Path, cache: Cache) -> Self:
        path = fold / FINAL_CHECKPOINT
        key = f"checkpoint/{fold.parent.name}/{fold.name}"
        stored = cache.get(key, [path], lambda: _from_checkpoint(path)) if path.is_file() else {}
        debug, cost = _optional(fold / "debug.json"), _optional(fold / COST_FILE)
        recipe = _optional(fold / RECIPE_FILE).get("settings", {})
        epochs = str(stored.get("epochs") or recipe.get("epochs") or debug.get("num_epochs"))
        per_epoch = str(recipe.get("steps_per_epoch") or debug.get("num_iterations_per_epoch"))
        return cls(
            stored.get("parameters"),
            int(epochs) * int(per_epoch) if (epochs + per_epoch).isdigit() else None,
            Curve(stored["seconds"], stored["pseudo_dice"]) if stored.get("seconds") else None,
            cost.get("peak_memory_bytes"),
            cost.get("device") or debug.get("gpu_name") or debug.get("device"),
            _optional(fold / TIMING_FILE).get("seconds_per_case", ()),
            _logged_seconds(fold),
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


def _from_checkpoint(path: Path) -> dict[str, Any]:
    from nnunet_gmln.prediction.checkpoints import read_checkpoint

    try:
        checkpoint = read_checkpoint(path)
    except InputError:
        return {}  # The masks can still be scored.
    log = checkpoint.get("logging", {})
    keys = ("epoch_start_timestamps", "epoch_end_timestamps", "ema_fg_dice")
    epochs = list(zip(*(log.get(key, ()) for key in keys), strict=False))
    return {
        "parameters": count_parameters(checkpoint["network_weights"]),
        "epochs": checkpoint.get("current_epoch"),
        # Summing epochs leaves out the time that an interrupted run lay idle.
        "seconds": list(accumulate(float(end - start) for start, end, _ in epochs)),
        "pseudo_dice": [float(dice) for *_, dice in epochs],
    }


def _logged_seconds(fold: Path) -> list[float]:
    for log in reversed(training_logs(fold)):
        if starts := re.findall(r"^([\d-]+ [\d:.]+): predicting ", log.read_text(errors="replace"), re.M):
            return [
                (end - start).total_seconds() for start, end in pairwise(map(datetime.fromisoformat, starts))
            ]
    return []


def _optional(path: Path) -> dict[str, Any]:
    return dict(read_json(path)) if path.is_file() else {}


def _of_known(how: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return how(known) if known else None


def _devices(names: Iterable[str | None]) -> str | None:
    return "; ".join(sorted({device for name in names if name for device in name.split("; ")})) or None
