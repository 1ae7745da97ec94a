"""The whole job on generated phantoms, with the commands that users type."""

import shlex
from collections.abc import Callable
from pathlib import Path

from nnunet_gmln import workspace
from nnunet_gmln.architectures import NETWORKS
from nnunet_gmln.brats.phantoms import write_phantoms
from nnunet_gmln.diagnostics.commands import run
from nnunet_gmln.errors import InputError
from nnunet_gmln.results.folder import RunFolder
from nnunet_gmln.runtime.hardware import choose_device

_DATASET_ID = 501
_SHAPE = (32, 36, 32)
_TRAINING_CASES = 200  # two folds then validate 80 patients, enough to call a gain of six points better
_FOLDS = ("--folds", "0-1")
_EPOCH = ("--set", "steps_per_epoch=12", "--set", "validation_steps=2")
_BUDGET = (*_FOLDS, "--batch-size", 2, "--epochs", 7, *_EPOCH)
_MARKER = ".nnunet-gmln-demo"


def run_demo(folder: Path, report: Callable[[str], object]) -> None:
    """Everything stays inside `folder`. A second run picks up where the first stopped."""
    folder = folder.absolute()
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise InputError(f"{folder} is not empty. Name another folder for the demo.")
    environment = workspace.environment_for(folder)
    for path in environment.values():
        Path(path).mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()

    def step(*command: object) -> None:
        report(f"\n$ {shlex.join(map(str, command))}")
        report(run(*command, environment=environment).rstrip())

    device = choose_device(None).type
    if not any(Path(environment["nnUNet_raw"]).glob("Dataset*")):
        write_phantoms(folder / "download", _TRAINING_CASES, shape=_SHAPE)
        write_phantoms(folder / "unseen", 3, shape=_SHAPE, seed=1)
        step("nnunet-gmln", "import", folder / "download", "--dataset-id", _DATASET_ID)
    report("\nPlanning, preprocessing and eight short training runs come next. They take a few minutes.")
    step("nnunet-gmln", "crossval", _DATASET_ID, *_BUDGET, "--device", device, "--jobs", 2)
    (results,) = Path(environment["nnUNet_results"]).glob("Dataset*")
    for model in RunFolder.all_in(results):
        if (network := model.fold(0).recipe().get("parts", {}).get("network")) in NETWORKS:
            step("nnunet-gmln", "predict", model.path, folder / "unseen", folder / f"masks_{network}")
            step("nnunet-gmln", "evaluate", folder / "unseen", folder / f"masks_{network}")
    step("nnunet-gmln", "compare", _DATASET_ID, *_FOLDS, "--output", folder / "comparison")
    report("\nThe scans are phantoms and the runs last seconds: this shows the commands, and ranks nothing.")
