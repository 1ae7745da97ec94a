"""Times the two prediction commands on a trained model."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from time import time

from nnunet_gmln.diagnostics.commands import run
from nnunet_gmln.results.fold import BEST_CHECKPOINT
from nnunet_gmln.results.folder import RunFolder


def time_prediction(
    folder: RunFolder,
    images: Path,
    *,
    device: str,
    folds: int,
    mirroring: bool,
    ours_too: bool,
    environment: Mapping[str, str],
) -> dict[str, float]:
    """`folder` has the fold "all", which is copied: the time does not depend on the weights."""
    for fold in range(folds):
        shutil.copytree(
            folder.fold("all").path, folder.fold(fold).path, ignore=shutil.ignore_patterns(BEST_CHECKPOINT)
        )
    model = folder.path
    stock: list[object] = ["nnUNetv2_predict", "-d", model.parent.name, "-i", images, "-tr", folder.trainer]
    stock += ["-p", folder.plans_name, "-c", folder.configuration_name]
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
