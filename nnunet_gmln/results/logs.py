"""What only a training log tells of a fold that stock's own trainer ran. Our trainers use the same words.

tests/test_nnunet_contract.py holds nnU-Net to this wording.
"""

import re
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from statistics import fmean, median

from nnunet_gmln.results.fold import Fold

_RECENT_EPOCHS = 10


@dataclass(frozen=True)
class Position:
    epochs_done: int
    epoch_seconds: float | None
    loss: float | None
    dice: float | None  # nnU-Net's pseudo Dice, on patches


def position(fold: Fold) -> Position:
    text = "".join(fold.logs())
    done, seconds, current = 0, [], 0
    for epoch, time in re.findall(r": Epoch (?:(\d+)|time: ([\d.]+) s) *$", text, re.M):
        if epoch:
            done = current = int(epoch)
        else:
            done = current + 1
            seconds.append(float(time))
    losses, dice = re.findall(r"train_loss (-?\d+\.\d+)", text), re.findall(r": Pseudo dice \[(.*)\]", text)
    by_region = re.findall(r"\d\.\d+(?:e-\d+)?|\de-\d+", dice[-1]) if dice else []
    return Position(
        done,
        median(seconds[-_RECENT_EPOCHS:]) if seconds else None,
        float(losses[-1]) if losses else None,
        fmean(map(float, by_region)) if by_region else None,
    )


def validates_on_training_cases(fold: Fold) -> bool:
    return any("validation cases are also in the training set" in log for log in fold.logs())


def training_cases(fold: Fold) -> int | None:
    counts = re.findall(r"split has (\d+) training", "".join(fold.logs()))
    return int(counts[-1]) if counts else None


def seconds_between_cases(fold: Fold) -> list[float]:
    """Of the final validation, waiting for masks to be written included."""
    for log in reversed(fold.logs()):
        if starts := re.findall(r"^([\d-]+ [\d:.]+): predicting ", log, re.M):
            return [
                (end - start).total_seconds() for start, end in pairwise(map(datetime.fromisoformat, starts))
            ]
    return []
