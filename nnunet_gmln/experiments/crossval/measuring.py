"""Measures every trainer in the same way, stock's own included, while nnU-Net validates a fold."""

from pathlib import Path
from time import perf_counter
from typing import Any

from nnunet_gmln.experiments.crossval.fold_state import FINAL_CHECKPOINT
from nnunet_gmln.files import write_json

COST_FILE = "cost.json"
TIMING_FILE = "timing.json"
TIMING_FORMAT = 1


def measure_validation(fold: Path) -> None:
    """The log's own times include waiting for masks to be written, which hides a fast network."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    from nnunet_gmln.runtime.hardware import device_name, peak_memory

    predict = nnUNetPredictor.predict_sliding_window_return_logits
    trains = not (fold / FINAL_CHECKPOINT).exists()
    seconds: list[float] = []

    def timed(predictor: nnUNetPredictor, *arguments: Any, **options: Any) -> Any:
        if trains and not (fold / COST_FILE).exists():  # our trainers have written it by now
            device = predictor.device
            write_json(
                fold / COST_FILE, {"peak_memory_bytes": peak_memory(device), "device": device_name(device)}
            )
        start = perf_counter()
        logits = predict(predictor, *arguments, **options).cpu()  # as nnU-Net does next; waits for the GPU
        seconds.append(perf_counter() - start)
        write_json(fold / TIMING_FILE, {"format": TIMING_FORMAT, "seconds_per_case": seconds})
        return logits

    nnUNetPredictor.predict_sliding_window_return_logits = timed
