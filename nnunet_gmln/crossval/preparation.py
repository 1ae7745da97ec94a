"""Plans, preprocesses and splits a dataset with nnU-Net's own commands, as far as that is still to do."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    def plans_file(self) -> Path:
        return self.folder / f"{self.plans}.json"

    @property
    def _under_way(self) -> Path:
        """Outlasts a kill, after which nnU-Net's files may be cut."""
        return self.folder / f".preparing-{self.plans}-{self.configuration}"

    def command(self) -> list[str] | None:
        """None if there is nothing left to do."""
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
        if (stored := stored_splits(self.folder, self._raw())) is not None:
            return stored
        patients = patients_of(self._cases(), self.dataset_json())
        if len(set(patients.values())) < FOLDS:
            raise InputError(f"{self.dataset} has fewer than {FOLDS} patients, too few to cross-validate.")
        is_one_each = len(set(patients.values())) == len(patients)
        return split_like_nnunet(list(patients)) if is_one_each else split_by_patient(patients)

    def fix_splits(self, splits: Splits) -> None:
        """Folds that start together would each write the file, and read it half written."""
        if not (self.folder / SPLITS_FILE).is_file():
            write_json(self.folder / SPLITS_FILE, splits)

    def _raw(self) -> Path | None:
        folder = workspace.optional_dataset_folder("nnUNet_raw", self.dataset)
        return folder if folder and (folder / "dataset.json").is_file() else None

    def dataset_json(self) -> dict[str, Any]:
        path = (self._raw() or self.folder) / "dataset.json"
        if not path.is_file():
            raise InputError(f"There is no dataset {self.dataset}. Make one with `nnunet-gmln import`.")
        return dict(read_json(path))

    def _cases(self) -> list[str]:
        described, raw = self.dataset_json(), self._raw()
        if "dataset" in described:
            return sorted(described["dataset"])
        labels, ending = (
            raw / "labelsTr" if raw else self.folder / "gt_segmentations",
            described["file_ending"],
        )
        return sorted(path.name.removesuffix(ending) for path in labels.glob(f"[!.]*{ending}"))

    def _is_preprocessed(self) -> bool:
        data = (
            self.folder / configuration_of(read_json(self.plans_file), self.configuration)["data_identifier"]
        )
        ending = self.dataset_json()["file_ending"]
        return data.is_dir() and all(
            (data / f"{case}.pkl").is_file()
            and (self.folder / "gt_segmentations" / (case + ending)).is_file()
            for case in self._cases()
        )
