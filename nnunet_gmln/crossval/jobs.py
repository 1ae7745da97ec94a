"""The training of one fold."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock

from nnunet_gmln.brats.splits import SPLITS_FILE
from nnunet_gmln.crossval.processes import Worker
from nnunet_gmln.crossval.worker import FOLD_VARIABLE
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json
from nnunet_gmln.plans_templates.plans_file import read_plans
from nnunet_gmln.results.basis import Setup, setup_of
from nnunet_gmln.results.fold import Fold
from nnunet_gmln.results.folder import RunFolder
from nnunet_gmln.results.safeguards import check_resumable
from nnunet_gmln.results.training_data import TrainingData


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
    variables: tuple[tuple[str, str], ...] = ()  # of the environment

    def __str__(self) -> str:
        return f"{self.contender} fold {self.fold}"

    @property
    def run(self) -> RunFolder:
        return RunFolder.of(self.results, self.trainer, self.plans, self.configuration)

    @property
    def folder(self) -> Fold:
        return self.run.fold(self.fold)

    @property
    def log(self) -> Path:
        return self.folder.command_log

    @property
    def command(self) -> list[str]:
        """With no checkpoint, --c starts from the beginning."""
        return [
            *("nnUNetv2_train", self.results.name, self.configuration, str(self.fold)),
            *("-tr", self.trainer, "-p", self.plans, "--npz", "--c", "-device", self.device),
        ]

    @property
    def is_finished(self) -> bool:
        return self.folder.validated_files() is not None

    def current_setup(self) -> Setup:
        data = TrainingData.named(self.results.name)
        return setup_of(read_plans(data.preprocessed, self.plans), self.configuration, data.dataset_json)

    def claim(self) -> BaseFileLock | None:
        """A lock that ends with this process, or None while another process has the fold."""
        lock = None
        try:
            lock = self.folder.lock("crossval")
            self.folder.lock().release()  # held by one of our trainers that was started by hand
        except InputError:
            if lock is not None:
                lock.release()
            return None
        return lock

    def start(self, variables: Mapping[str, str]) -> Worker:
        """For whoever holds the claim."""
        self.folder.set_cut_checkpoints_aside()
        if self.trainer.split("_")[0] == "nnUNetTrainer":
            self._guard_stocks_trainer()
        own = {**dict(self.variables), FOLD_VARIABLE: str(self.folder.path)}
        return Worker(self.command, {**variables, **own}, self.log)

    def _guard_stocks_trainer(self) -> None:
        """Checks and records as our trainers do. A job may start days after it was submitted."""
        data = TrainingData.named(self.results.name)
        splits = read_json(data.preprocessed / SPLITS_FILE, list)
        basis = data.basis(self.current_setup(), splits[self.fold])
        check_resumable(self.folder, basis)
        self.folder.write_basis(basis)
