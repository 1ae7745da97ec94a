"""Runs one of nnU-Net's commands on a share of the cores, for as long as whoever started it lives."""

import multiprocessing
import os
import sys
from importlib.metadata import entry_points
from pathlib import Path

from nnunet_gmln.errors import report_input_errors_plainly
from nnunet_gmln.plans_templates.stock_patches import read_json_as_editors_save_it
from nnunet_gmln.processes import end_with_parent

FOLD_VARIABLE = "NNUNET_GMLN_FOLD_FOLDER"


def main() -> None:
    end_with_parent()  # which holds the fold's lock
    sys.argv = sys.argv[1:]
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdigit():  # `nnUNetv2_train -device cpu` would start a thread for every core of the machine
        multiprocessing.cpu_count = lambda: int(threads)
    command = next(iter(entry_points(group="console_scripts", name=sys.argv[0]))).load()
    report_input_errors_plainly()
    read_json_as_editors_save_it()
    if FOLD_VARIABLE in os.environ and "nnunetv2.inference.predict_from_raw_data" in sys.modules:
        from nnunet_gmln.crossval.measuring import measure_validation
        from nnunet_gmln.results.fold import Fold

        measure_validation(Fold(Path(os.environ[FOLD_VARIABLE])))
    command()


if __name__ == "__main__":
    main()
