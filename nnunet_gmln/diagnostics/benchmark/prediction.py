"""Times the two prediction commands on a trained model."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from time import time

from nnunet_gmln.diagnostics.commands import run
from nnunet_gmln.prediction.rounding import FP32_TAKES_OVER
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
) -> tuple[dict[str, float], list[str]]:
    """The figures, and what else they depend on. `folder` has the fold "all", which is copied."""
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
    figures, remarks = {}, []
    for name, command in {"stock_predict": stock, **({"our_predict": ours} if ours_too else {})}.items():
        launched = time()
        output = run(*command, model / name, environment=environment)
        finished = time()
        written = sorted(
            mask.stat().st_mtime for mask in (model / name).glob(f"*{folder.dataset_json['file_ending']}")
        )
        figures[f"{name}_command_seconds"] = finished - launched
        figures[f"{name}_first_case_seconds"] = written[0] - launched
        figures[f"{name}_case_seconds"] = (written[-1] - written[0]) / (len(written) - 1)
        if FP32_TAKES_OVER in output:
            remarks.append(
                "nnunet-gmln predict used fp32 too, as this barely trained model's masks are close calls."
            )
    return figures, remarks
