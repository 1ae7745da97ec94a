"""Measures every trainer in the same way, stock's own included, while nnU-Net validates a fold."""

from time import perf_counter
from typing import Any

from nnunet_gmln.results.fold import Fold


def measure_validation(fold: Fold) -> None:
    """The log's own times include waiting for masks to be written, which hides a fast network."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    from nnunet_gmln.runtime.hardware import device_name, peak_memory

    predict = nnUNetPredictor.predict_sliding_window_return_logits
    trains = not fold.final_checkpoint.exists()
    seconds: list[float] = []

    def timed(predictor: nnUNetPredictor, *arguments: Any, **options: Any) -> Any:
        if trains and fold.cost()[0] is None:  # our trainers have written it by now
            fold.write_cost(peak_memory(predictor.device), device_name(predictor.device))
        start = perf_counter()
        logits = predict(predictor, *arguments, **options).cpu()  # as nnU-Net does next; waits for the GPU
        seconds.append(perf_counter() - start)
        fold.write_seconds_per_case(seconds)
        return logits

    nnUNetPredictor.predict_sliding_window_return_logits = timed
