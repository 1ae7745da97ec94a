"""Prepares the data, then measures each contender in turn."""

import os
import platform
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from time import time
from typing import Any

import psutil
import torch
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunet_gmln import workspace
from nnunet_gmln.brats.phantoms import write_phantoms
from nnunet_gmln.diagnostics.benchmark.prediction import time_prediction
from nnunet_gmln.diagnostics.commands import run
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json, write_json
from nnunet_gmln.plans_templates.derive import derive_plans
from nnunet_gmln.plans_templates.plans_file import read_plans
from nnunet_gmln.results.folder import RunFolder
from nnunet_gmln.runtime.hardware import device_name
from nnunet_gmln.runtime.paths import VARIABLE
from nnunet_gmln.runtime.verdicts import CACHE_VARIABLE

BASELINE = "nnUNetTrainer"
RESULT_FORMAT = 1

_PHANTOM_DATASET = "Dataset001_BraTS"
_PHANTOM_SHAPE = (155, 190, 155)  # about a brain at 1 mm, so that nnU-Net plans a full-size patch


@dataclass(frozen=True, kw_only=True)
class Setup:
    dataset: str | None
    trainers: Sequence[str]
    patch_size: Sequence[int] | None
    device: str
    epochs: int
    steps: int
    cases: int
    folds: int
    mirroring: bool


def benchmark(setup: Setup, report: Callable[[str], object]) -> dict[str, Any]:
    """Nothing is written to the user's nnU-Net folders."""
    if setup.cases == 1:
        raise InputError(
            "Time at least 2 cases, to tell start-up from the time per case, or 0 to skip prediction."
        )
    with TemporaryDirectory(prefix="nnunet-gmln-benchmark-") as temporary:
        scratch = Path(temporary)
        environment = workspace.environment_for(scratch)
        if setup.dataset is None:
            report("Generating and preprocessing phantoms")
            dataset = _prepare_phantoms(scratch, max(2, setup.cases), environment)
        else:
            dataset = workspace.dataset_name(setup.dataset)
            environment |= {name: str(workspace.root(name)) for name in ("nnUNet_raw", "nnUNet_preprocessed")}
        preprocessed = Path(environment["nnUNet_preprocessed"], dataset)
        plans = read_plans(preprocessed, "nnUNetPlans")
        if setup.patch_size is not None:
            plans = derive_plans(plans, "unet", patch_size=setup.patch_size)
        dataset_json = read_json(preprocessed / "dataset.json", dict)
        if setup.cases:
            _copy_images(
                Path(environment["nnUNet_raw"], dataset), dataset_json, setup.cases, scratch / "images"
            )

        results = {}
        for trainer in (BASELINE, *setup.trainers):
            report(f"Timing {trainer}")
            # Empty caches make every start a cold one.
            cold = environment | {
                "TORCHINDUCTOR_CACHE_DIR": str(scratch / trainer),
                "TRITON_CACHE_DIR": str(scratch / trainer),
                CACHE_VARIABLE: str(scratch / trainer),
            }
            job = asdict(setup) | {
                "trainer": trainer,
                "plans": plans,
                "dataset_json": dataset_json,
                "launched": time(),
            }
            write_json(scratch / "job.json", job)
            module = "nnunet_gmln.diagnostics.benchmark.training"
            run(
                sys.executable, "-m", module, scratch / "job.json", scratch / "figures.json", environment=cold
            )
            results[trainer] = read_json(scratch / "figures.json")
            if setup.cases:
                figures, remarks = time_prediction(
                    RunFolder.of(
                        Path(environment["nnUNet_results"], dataset),
                        trainer,
                        plans["plans_name"],
                        "3d_fullres",
                    ),
                    scratch / "images",
                    device=setup.device,
                    folds=setup.folds,
                    mirroring=setup.mirroring,
                    ours_too=trainer != BASELINE,
                    environment=cold,
                )
                results[trainer] |= figures
                results[trainer]["paths"] += remarks
    configuration = plans["configurations"]["3d_fullres"]
    return {
        "format": RESULT_FORMAT,
        "setup": asdict(setup) | {key: configuration[key] for key in ("patch_size", "batch_size")},
        "machine": _machine(torch.device(setup.device)),
        "results": results,
    }


def _prepare_phantoms(scratch: Path, cases: int, environment: dict[str, str]) -> str:
    for folder in environment.values():
        Path(folder).mkdir()
    write_phantoms(scratch / "phantoms", cases, shape=_PHANTOM_SHAPE)
    run("nnunet-gmln", "import", scratch / "phantoms", "--dataset-id", 1, environment=environment)
    run(
        "nnUNetv2_plan_and_preprocess",
        "-d",
        1,
        "-c",
        "3d_fullres",
        "-np",
        2,
        "-npfp",
        2,
        environment=environment,
    )
    return _PHANTOM_DATASET


def _copy_images(raw: Path, dataset_json: dict[str, Any], cases: int, destination: Path) -> None:
    available = sorted(get_filenames_of_train_images_and_targets(str(raw), dataset_json).items())
    if len(available) < cases:
        raise InputError(f"{raw} has {len(available)} cases, fewer than --cases {cases}.")
    destination.mkdir()
    for name, files in available[:cases]:
        for channel, image in enumerate(files["images"]):
            shutil.copy(image, destination / f"{name}_{channel:04}{dataset_json['file_ending']}")


def _machine(device: torch.device) -> dict[str, Any]:
    return {
        "device": device_name(device),
        "cpu": device_name(torch.device("cpu")),
        "memory_bytes": psutil.virtual_memory().total,
        "platform": platform.platform(),
        "versions": {package: version(package) for package in ("nnunet-gmln", "nnunetv2", "torch")}
        | {"python": platform.python_version(), "cuda": torch.version.cuda},
        "environment": {
            k: v for k, v in os.environ.items() if k in (VARIABLE, "nnUNet_compile", "nnUNet_n_proc_DA")
        },
    }
