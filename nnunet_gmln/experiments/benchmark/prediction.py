"""Times the two prediction commands on a trained model."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from time import time

from nnunet_gmln.experiments.commands import run


def time_prediction(
    model: Path,
    images: Path,
    *,
    device: str,
    folds: int,
    mirroring: bool,
    ours_too: bool,
    environment: Mapping[str, str],
) -> dict[str, float]:
    """`model` has the fold "all", which is copied: the time does not depend on the weights."""
    for fold in range(folds):
        shutil.copytree(
            model / "fold_all", model / f"fold_{fold}", ignore=shutil.ignore_patterns("checkpoint_best.pth")
        )
    trainer, plans, configuration = model.name.split("__")
    stock: list[object] = [
        "nnUNetv2_predict",
        "-d",
        model.parent.name,
        "-tr",
        trainer,
        "-p",
        plans,
        "-c",
        configuration,
        "-i",
        images,
    ]
    stock += ["-f", *range(folds), "-device", device, *([] if mirroring else ["--disable_tta"]), "-o"]
    ours: list[object] = [
        "nnunet-gmln",
        "predict",
        "--device",
        device,
        "--mirroring" if mirroring else "--no-mirroring",
        model,
        images,
    ]
    figures = {}
    for name, command in {"stock_predict": stock, **({"our_predict": ours} if ours_too else {})}.items():
        launched = time()
        run(*command, model / name, environment=environment)
        finished = time()
        written = sorted(path.stat().st_mtime for path in (model / name).iterdir() if not _is_side_file(path))
        figures[f"{name}_command_seconds"] = finished - launched
        figures[f"{name}_first_case_seconds"] = written[0] - launched
        figures[f"{name}_case_seconds"] = (written[-1] - written[0]) / (len(written) - 1)
    return figures


def _is_side_file(path: Path) -> bool:
    return path.is_dir() or path.suffix in (".json", ".csv")
