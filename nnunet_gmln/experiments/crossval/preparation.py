"""Plans, preprocesses and splits a dataset with nnU-Net's own commands, as far as that is still to do."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from nnunet_gmln import workspace
from nnunet_gmln.brats.names import patient_of
from nnunet_gmln.brats.record import Record
from nnunet_gmln.brats.splits import FOLDS, Splits, split_by_patient, split_like_nnunet
from nnunet_gmln.errors import InputError
from nnunet_gmln.experiments.crossval.processes import Worker, usable_cores
from nnunet_gmln.files import read_json, write_json
from nnunet_gmln.processes import last_line

SPLITS_FILE = "splits_final.json"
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
        processes = os.environ.get("nnUNet_def_n_proc") or str(min(usable_cores(), _STOCK_PREPROCESSORS))
        number = re.sub(r"Dataset0*(\d+).*", r"\1", self.dataset)
        shared = ["-d", number, "-c", self.configuration, "-np", processes]
        if self.plans_file.is_file():
            return ["nnUNetv2_preprocess", *shared, "-plans_name", self.plans]
        command = ["nnUNetv2_plan_and_preprocess", *shared, "-npfp", processes]
        if self.spacing:
            command += ["-overwrite_target_spacing", *[f"{self.spacing:g}"] * 3]
            command += ["-overwrite_plans_name", self.plans]
        elif self.plans != "nnUNetPlans":
            raise InputError(f"{self.plans_file} does not exist. Make it with nnUNetv2_plan_experiment.")
        return command + ["--clean"] * self._under_way.exists()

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
        for folder in (self.folder, self._raw()):
            if folder and (folder / SPLITS_FILE).is_file():
                return read_splits(folder / SPLITS_FILE)
        record = Record.of(self._dataset_json())
        known = record.patients if record else {}
        patients = {case: known.get(case) or patient_of(case) for case in self._cases()}
        if len(set(patients.values())) < FOLDS:
            raise InputError(f"{self.dataset} has fewer than {FOLDS} patients, too few to cross-validate.")
        is_one_each = len(set(patients.values())) == len(patients)
        return split_like_nnunet(list(patients)) if is_one_each else split_by_patient(patients)

    def fix_splits(self, splits: Splits) -> None:
        """Folds that start together would each write the file, and read it half written."""
        if not (self.folder / SPLITS_FILE).is_file():
            write_json(self.folder / SPLITS_FILE, splits)

    def _raw(self) -> Path | None:
        """A cluster may hold only the preprocessed data."""
        if not os.environ.get("nnUNet_raw"):
            return None
        folder = workspace.root("nnUNet_raw") / self.dataset
        return folder if (folder / "dataset.json").is_file() else None

    def _dataset_json(self) -> dict[str, Any]:
        path = (self._raw() or self.folder) / "dataset.json"
        if not path.is_file():
            raise InputError(f"There is no dataset {self.dataset}. Make one with `nnunet-gmln import`.")
        return dict(read_json(path))

    def _cases(self) -> list[str]:
        described, raw = self._dataset_json(), self._raw()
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
        ending = self._dataset_json()["file_ending"]
        return data.is_dir() and all(
            (data / f"{case}.pkl").is_file()
            and (self.folder / "gt_segmentations" / (case + ending)).is_file()
            for case in self._cases()
        )


def read_splits(path: Path) -> Splits:
    splits = read_json(path)
    if not isinstance(splits, list) or not all(
        isinstance(fold, dict) and {"train", "val"} <= fold.keys() for fold in splits
    ):
        raise InputError(f'{path} must list folds, each with "train" and "val".')
    return splits


def configuration_of(plans: dict[str, Any], name: str) -> dict[str, Any]:
    """With what it inherits. nnU-Net's PlansManager does the same, but takes seconds to import."""
    known, merged = dict(plans["configurations"]), dict[str, Any]()
    while True:
        if name not in known:
            names = ", ".join(plans["configurations"])
            raise InputError(f"{plans['plans_name']} has no configuration {name}, only: {names}.")
        own = known.pop(name)
        merged = own | merged
        if "inherits_from" not in own:
            return merged
        name = own["inherits_from"]
