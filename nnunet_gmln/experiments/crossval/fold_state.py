"""What nnU-Net's files say about one fold."""

import json
import re
from pathlib import Path, PureWindowsPath

FINAL_CHECKPOINT = "checkpoint_final.pth"


def validated_files(fold: Path) -> list[str] | None:
    """The names of the validation masks, or None if the fold is unfinished."""
    if (fold / "checkpoint_latest.pth").exists() and _is_newer(fold / "checkpoint_latest.pth", fold):
        return None  # Stock trains anew beside the old results.
    try:
        summary = json.loads((fold / "validation" / "summary.json").read_bytes())
    except (FileNotFoundError, ValueError):  # nnU-Net writes it last, and not atomically
        return None
    try:
        # A Windows path splits at both kinds of slash.
        return sorted(PureWindowsPath(case["prediction_file"]).name for case in summary["metric_per_case"])
    except (KeyError, TypeError):
        return None


def _is_newer(checkpoint: Path, fold: Path) -> bool:
    final = fold / FINAL_CHECKPOINT
    return not final.exists() or checkpoint.stat().st_mtime > final.stat().st_mtime


def training_logs(fold: Path) -> list[Path]:
    """Oldest first. The numbers in their names are not padded."""
    return sorted(
        fold.glob("training_log_*.txt"), key=lambda log: list(map(int, re.findall(r"\d+", log.name)))
    )


def training_log(fold: Path) -> str:
    return "".join(log.read_text(errors="replace") for log in training_logs(fold))
