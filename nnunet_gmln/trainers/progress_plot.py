"""Draws nnU-Net's progress.png. As a program, it reads the curves as JSON from standard input."""

import json
import sys
from pathlib import Path
from typing import Any

from nnunetv2.training.logging.nnunet_logger import LocalLogger

from nnunet_gmln.files import atomic


def plot_progress(curves: dict[str, list[Any]], folder: str) -> None:
    logger = LocalLogger()
    logger.load_checkpoint(curves)
    with atomic(Path(folder, "progress.png")) as draft:
        logger.plot_progress_png(str(draft.parent))


if __name__ == "__main__":
    plot_progress(json.load(sys.stdin), sys.argv[1])
