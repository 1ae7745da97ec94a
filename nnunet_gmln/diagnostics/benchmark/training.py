"""Times one trainer. Runs as a program, so that each starts cold and has its memory to itself."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter, time
from typing import Any

import torch
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

from nnunet_gmln.architectures.cost import count_cost
from nnunet_gmln.files import read_json, write_json
from nnunet_gmln.runtime.hardware import peak_memory, synchronize
from nnunet_gmln.runtime.inference import Inference
from nnunet_gmln.trainers.fast import FastTrainer

_SECONDS_PER_MEASUREMENT = 2
_STEPS_OF_A_RUN = 1000 * 250
_TILES_OF_A_JOB = 250 * 64
_LOADER_WARM_UP, _LOADER_BATCHES = 12, 30


def measure(job: dict[str, Any]) -> dict[str, Any]:
    device = torch.device(job["device"])
    torch.set_num_threads(1 if device.type == "cuda" else os.cpu_count() or 1)  # as nnUNetv2_train does
    torch.backends.cudnn.benchmark = True
    plans = job["plans"] | {"continue_training": False}
    trainer = recursive_find_trainer_class_by_name(job["trainer"])(
        plans, "3d_fullres", "all", job["dataset_json"], device
    )
    trainer.num_epochs, trainer.num_iterations_per_epoch = job["epochs"], job["steps"]
    trainer.num_val_iterations_per_epoch = max(1, job["steps"] // 5)

    # The path is that of a whole training run, whose trial then counts towards the cold start.
    trainer.steps_to_come = lambda: _STEPS_OF_A_RUN
    epoch_ends: list[float] = []
    batches: list[Any] = []
    end_epoch, train_step = trainer.on_epoch_end, trainer.train_step

    def note_epoch_end() -> None:
        end_epoch()
        epoch_ends.append(time())

    def keep_batch(batch: Any) -> Any:
        batches[:] = [batch]
        return train_step(batch)

    trainer.on_epoch_end, trainer.train_step = note_epoch_end, keep_batch
    trainer.run_training()

    trainer.network.train()
    for _ in range(5 if device.type == "cuda" else 0):  # the graphs were freed when training ended
        train_step(batches[0])
    step = _median_seconds(lambda: train_step(batches[0]), device)
    memory = trainer.peak_memory() if hasattr(trainer, "peak_memory") else peak_memory(device)

    trainer.set_deep_supervision_enabled(False)
    network = getattr(trainer.network, "_orig_mod", trainer.network).eval()  # prediction does not compile
    tile = batches[0]["data"][:1].to(device)
    cost = count_cost(network, tile.shape[1:], "gpu" if device.type == "cuda" else "cpu")
    paths: list[str] = []
    predict = partial(network, tile)
    if isinstance(trainer, FastTrainer):
        paths.append(trainer._stepper.path_in_words)
        inference = Inference(paths.append)
        inference.expect(_TILES_OF_A_JOB)
        predict = partial(inference, network, tile)
    with torch.inference_mode(), torch.autocast("cuda") if device.type == "cuda" else nullcontext():
        for _ in range(5 if device.type == "cuda" else 2):
            predict()
        tile_seconds = _median_seconds(predict, device)
    return {
        "paths": [line for line in paths if " runs as " in line],
        "parameters": cost.parameters,
        "multiply_accumulates": cost.multiply_accumulates,
        "step_seconds": step,
        "epoch_seconds": (epoch_ends[-1] - epoch_ends[0]) / (len(epoch_ends) - 1),
        "cold_start_seconds": epoch_ends[0] - job["launched"],
        "peak_memory_bytes": memory,
        "tile_seconds": tile_seconds,
        "batch_seconds": _batch_seconds(trainer, device),
    }


def _batch_seconds(trainer: Any, device: torch.device) -> float:
    """The mean time for a training batch when nothing else runs."""
    loaders = trainer.get_dataloaders()
    for _ in range(_LOADER_WARM_UP):
        next(loaders[0])
    synchronize(device)
    start = perf_counter()
    for _ in range(_LOADER_BATCHES):
        next(loaders[0])
    synchronize(device)
    seconds = (perf_counter() - start) / _LOADER_BATCHES
    for loader in loaders:
        if isinstance(loader, NonDetMultiThreadedAugmenter):
            loader._finish()
    return seconds


def _median_seconds(work: Callable[[], object], device: torch.device) -> float:
    seconds: list[float] = []
    while sum(seconds) < _SECONDS_PER_MEASUREMENT:
        synchronize(device)
        start = perf_counter()
        work()
        synchronize(device)
        seconds.append(perf_counter() - start)
    return median(seconds)


if __name__ == "__main__":
    write_json(Path(sys.argv[2]), measure(read_json(Path(sys.argv[1]))))
