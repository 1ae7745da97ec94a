"""One fold's folder, as nnU-Net and our trainers fill it."""

import json
import math
import re
import zipfile
import zlib
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path, PureWindowsPath
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json, write_json
from nnunet_gmln.results.basis import Basis

FINAL_CHECKPOINT, LATEST_CHECKPOINT = "checkpoint_final.pth", "checkpoint_latest.pth"
BEST_CHECKPOINT = "checkpoint_best.pth"
RECIPE_FORMAT, TIMING_FORMAT, BASIS_FORMAT = 2, 1, 1

_RECIPE, _COST, _TIMING, _BASIS = "recipe.json", "cost.json", "timing.json", "basis.json"


def versions() -> dict[str, str]:
    return {package: version(package) for package in ("nnunet-gmln", "nnunetv2", "torch")}


def is_intact(checkpoint: Path) -> bool:
    """A checkpoint is a zip file, whose checksums PyTorch writes but does not check."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            for member in archive.infolist():
                if member.CRC:  # PyTorch can be told to leave them out
                    archive.read(member)
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError, zlib.error):
        return False
    return True


@dataclass(frozen=True)
class Fold:
    path: Path

    @property
    def name(self) -> str:
        """Its number, or "all"."""
        return self.path.name.removeprefix("fold_")

    @property
    def final_checkpoint(self) -> Path:
        return self.path / FINAL_CHECKPOINT

    @property
    def checkpoints(self) -> list[Path]:
        return sorted(self.path.glob("checkpoint_*.pth"))

    @property
    def validation(self) -> Path:
        return self.path / "validation"

    @property
    def summary_file(self) -> Path:
        return self.validation / "summary.json"

    @property
    def command_log(self) -> Path:
        """All that crossval's command prints. It lies outside the fold, which a trainer may move."""
        return self.path.with_name("crossval_logs") / f"{self.path.name}.log"

    def validated_files(self) -> list[str] | None:
        """The names of the validation masks, or None if the fold is unfinished."""
        latest, final = self.path / LATEST_CHECKPOINT, self.final_checkpoint
        if latest.exists() and (not final.exists() or latest.stat().st_mtime > final.stat().st_mtime):
            return None  # Stock trains anew beside the old results.
        try:  # nnU-Net writes the summary last, and not atomically
            cases = json.loads(self.summary_file.read_bytes())["metric_per_case"]
            # A Windows path splits at both kinds of slash.
            return sorted(PureWindowsPath(case["prediction_file"]).name for case in cases)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def validation_dice(self) -> dict[str, float | None]:
        """nnU-Net's mean over the cases, under its keys, such as "(1, 2)". None for what no case has."""
        means = read_json(self.summary_file, dict).get("mean", {})
        return {key: None if math.isnan(mean["Dice"]) else mean["Dice"] for key, mean in means.items()}

    def logs(self) -> list[str]:
        """The text of each training log, oldest first. The numbers in their names are not padded."""
        files = self.path.glob("training_log_*.txt")
        ordered = sorted(files, key=lambda log: list(map(int, re.findall(r"\d+", log.name))))
        return [log.read_text(errors="replace") for log in ordered]

    def lock(self, holder: str = "") -> BaseFileLock:
        """Held until released or until the process ends, however it ends. Each kind of holder has its own."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path.with_name(".".join(filter(None, [f".{self.path.name}", holder, "lock"]))))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another process is training {self.path}.") from None
        return lock

    def set_cut_checkpoints_aside(self) -> None:
        """Stock's own trainers write in place. Without the cut file, --c takes the next best."""
        for checkpoint in self.checkpoints:
            if not is_intact(checkpoint):
                checkpoint.replace(checkpoint.with_suffix(".cut"))

    def recipe(self) -> dict[str, Any]:
        """Empty for stock's own trainers, and after nnU-Net's zip export."""
        return self._optional(_RECIPE)

    def write_recipe(self, recipe: dict[str, Any]) -> None:
        write_json(self.path / _RECIPE, {"format": RECIPE_FORMAT, **recipe, "versions": versions()})

    def basis(self) -> Basis | None:
        """None for a fold that an earlier release trained, or stock's own trainer outside crossval."""
        if not (stored := self._optional(_BASIS)):
            return None
        if stored.pop("format", None) != BASIS_FORMAT or stored.keys() != Basis.__annotations__.keys():
            raise InputError(f"{self.path / _BASIS} is damaged, or was written by a newer nnunet-gmln.")
        return Basis(**stored)

    def write_basis(self, basis: Basis) -> None:
        write_json(self.path / _BASIS, {"format": BASIS_FORMAT, **asdict(basis)})

    def budget(self) -> tuple[int | None, int | None]:
        """The epochs, and the steps of each."""
        settings, debug = self.recipe().get("settings", {}), self._optional("debug.json")
        epochs, steps = (
            str(settings.get(ours) or debug.get(stocks))
            for ours, stocks in (("epochs", "num_epochs"), ("steps_per_epoch", "num_iterations_per_epoch"))
        )
        return int(epochs) if epochs.isdigit() else None, int(steps) if steps.isdigit() else None

    def cost(self) -> tuple[int | None, str | None]:
        """The peak of training's memory in bytes, and the device."""
        cost, debug = self._optional(_COST), self._optional("debug.json")
        return cost.get("peak_memory_bytes"), cost.get("device") or debug.get("gpu_name") or debug.get(
            "device"
        )

    def write_cost(self, peak_memory_bytes: int, device: str) -> None:
        write_json(self.path / _COST, {"peak_memory_bytes": peak_memory_bytes, "device": device})

    def seconds_per_case(self) -> list[float]:
        return list(self._optional(_TIMING).get("seconds_per_case", ()))

    def write_seconds_per_case(self, seconds: list[float]) -> None:
        write_json(self.path / _TIMING, {"format": TIMING_FORMAT, "seconds_per_case": seconds})

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self.path / name, dict) if (self.path / name).is_file() else {}
