"""Plans, preprocesses and splits a dataset with nnU-Net's own commands, as far as that is still to do."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from nnunet_gmln import workspace
from nnunet_gmln.brats.splits import (
    FOLDS,
    SPLITS_FILE,
    Splits,
    patients_of,
    split_by_patient,
    split_like_nnunet,
    stored_splits,
)
from nnunet_gmln.crossval.processes import Worker
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json, write_json
from nnunet_gmln.plans_templates.plans_file import configuration_of
from nnunet_gmln.processes import last_line, usable_cores
from nnunet_gmln.results.basis import some_of
from nnunet_gmln.results.training_data import TrainingData, is_outdated

_STOCK_PREPROCESSORS = 4  # for 3d_fullres, where memory is the limit


@dataclass(frozen=True)
class Preparation:
    dataset: str
    plans: str
    configuration: str
    spacing: float | None = None

    @property
    def folder(self) -> Path:
        return workspace.root("nnUNet_preprocessed") / self.dataset

    @property
    def data(self) -> TrainingData:
        return TrainingData.named(self.dataset)

    @property
    def plans_file(self) -> Path:
        return self.folder / f"{self.plans}.json"

    @property
    def _under_way(self) -> Path:
        """Outlasts a kill, after which nnU-Net's files may be cut."""
        return self.folder / f".preparing-{self.plans}-{self.configuration}"

    def command(self) -> list[str] | None:
        """None if there is nothing left to do."""
        self.data.check_description()
        if self.plans_file.is_file() and not self._under_way.exists() and self._is_preprocessed():
            return None
        if not (raw := workspace.root("nnUNet_raw") / self.dataset).is_dir():
            raise InputError(f"{self.dataset} is not preprocessed with {self.plans}, and {raw} is missing.")
        _, *shared, _, _ = self.preprocessing()
        if self.plans_file.is_file():
            return self.preprocessing()
        command = ["nnUNetv2_plan_and_preprocess", *shared, "-npfp", shared[-1]]
        if self.spacing:
            command += ["-overwrite_target_spacing", *[f"{self.spacing:g}"] * 3]
            command += ["-overwrite_plans_name", self.plans]
        elif self.plans != "nnUNetPlans":
            raise InputError(f"{self.plans_file} does not exist. Make it with nnUNetv2_plan_experiment.")
        return command + ["--clean"] * self._under_way.exists()

    def preprocessing(self) -> list[str]:
        processes = os.environ.get("nnUNet_def_n_proc") or str(min(usable_cores(), _STOCK_PREPROCESSORS))
        number = re.sub(r"Dataset0*(\d+).*", r"\1", self.dataset)
        return [
            "nnUNetv2_preprocess",
            "-d",
            number,
            "-c",
            self.configuration,
            "-np",
            processes,
            "-plans_name",
            self.plans,
        ]

    def run(self, report: Callable[[str], None]) -> None:
        with self.lock():
            if not (command := self.command()):
                return
            if corrected := self.data.corrected_cases():
                report(f"The label of {some_of(corrected)} has changed since it was preprocessed.")
                self.data.discard(corrected)
            log = self.folder / "crossval_preprocessing.log"
            report(f"Preprocessing {self.dataset}. The log is {log}")
            self._under_way.touch()
            if Worker([*command, "--no_pbar"], {}, log).wait():
                raise InputError(f"{command[0]} failed: {last_line(log)}\nThe log is {log}")
            self._under_way.unlink()

    def lock(self) -> FileLock:
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / ".crossval.lock")

    def splits(self) -> Splits:
        """The dataset's own, or else new ones that keep a patient's scans together."""
        data = self.data
        if (stored := stored_splits(self.folder, data.raw)) is not None:
            return stored
        patients = patients_of(data.cases(), data.dataset_json)
        if len(set(patients.values())) < FOLDS:
            raise InputError(f"{self.dataset} has fewer than {FOLDS} patients, too few to cross-validate.")
        is_one_each = len(set(patients.values())) == len(patients)
        return split_like_nnunet(list(patients)) if is_one_each else split_by_patient(patients)

    def fix_splits(self, splits: Splits) -> None:
        """Folds that start together would each write the file, and read it half written."""
        if not (self.folder / SPLITS_FILE).is_file():
            write_json(self.folder / SPLITS_FILE, splits)

    def _is_preprocessed(self) -> bool:
        data, planned = self.data, configuration_of(read_json(self.plans_file), self.configuration)
        folder = self.folder / planned["data_identifier"]
        is_complete = folder.is_dir() and all(
            (folder / f"{case}.pkl").is_file() and data.prepared_label_file(case).is_file()
            for case in data.cases()
        )
        return is_complete and not is_outdated(folder) and not data.corrected_cases()
