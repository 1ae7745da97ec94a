"""The training of one fold."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from nnunet_gmln.errors import InputError
from nnunet_gmln.experiments.crossval.fold_state import validated_files
from nnunet_gmln.experiments.crossval.processes import Worker
from nnunet_gmln.experiments.crossval.worker import FOLD_VARIABLE
from nnunet_gmln.trainers.fold_folder import lock_fold


@dataclass(frozen=True)
class Job:
    contender: str
    results: Path  # the dataset's folder in nnUNet_results
    trainer: str
    plans: str
    configuration: str
    fold: int
    epochs: int
    device: str

    def __str__(self) -> str:
        return f"{self.contender} fold {self.fold}"

    @property
    def folder(self) -> Path:
        return self.results / f"{self.trainer}__{self.plans}__{self.configuration}" / f"fold_{self.fold}"

    @property
    def log(self) -> Path:
        """All that the command prints. It lies outside the fold, which a trainer may move."""
        return self.folder.with_name("crossval_logs") / f"{self.folder.name}.log"

    @property
    def command(self) -> list[str]:
        """With no checkpoint, --c starts from the beginning."""
        return [
            *("nnUNetv2_train", self.results.name, self.configuration, str(self.fold)),
            *("-tr", self.trainer, "-p", self.plans, "--npz", "--c", "-device", self.device),
        ]

    @property
    def is_finished(self) -> bool:
        return validated_files(self.folder) is not None

    def claim(self) -> BaseFileLock | None:
        """A lock that ends with this process, or None while another process has the fold."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder.with_name(f".{self.folder.name}.crossval.lock"))
        try:
            lock.acquire(blocking=False)
            lock_fold(self.folder).release()  # held by one of our trainers that was started by hand
        except (Timeout, InputError):
            lock.release()
            return None
        return lock

    def start(self, variables: Mapping[str, str]) -> Worker:
        """For whoever holds the claim."""
        for checkpoint in self.folder.glob("checkpoint_*.pth"):
            # Stock's own trainers write in place. Without the cut file, --c takes the next best.
            if not zipfile.is_zipfile(checkpoint):
                checkpoint.replace(checkpoint.with_suffix(".cut"))
        return Worker(self.command, {**variables, FOLD_VARIABLE: str(self.folder)}, self.log)
