"""Runs one of nnU-Net's commands on a share of the cores, for as long as whoever started it lives."""

import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

import psutil

FOLD_VARIABLE = "NNUNET_GMLN_FOLD_FOLDER"


def main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.argv = sys.argv[1:]
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdigit():  # `nnUNetv2_train -device cpu` would start a thread for every core of the machine
        multiprocessing.cpu_count = lambda: int(threads)
    command = next(iter(entry_points(group="console_scripts", name=sys.argv[0]))).load()
    if FOLD_VARIABLE in os.environ and "nnunetv2.inference.predict_from_raw_data" in sys.modules:
        from nnunet_gmln.experiments.crossval.measuring import measure_validation

        measure_validation(Path(os.environ[FOLD_VARIABLE]))
    command()


def _end_with_parent() -> None:
    """The parent holds the fold's lock, and the other end of standard input."""
    os.read(0, 1)
    this = psutil.Process()
    for process in (*this.children(recursive=True), this):
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main()
