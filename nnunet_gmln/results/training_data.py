"""A dataset's raw and preprocessed folders as they are now, and whether the second still follows the first."""

import filecmp
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from nnunet_gmln import workspace
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json
from nnunet_gmln.results.basis import Basis, Setup, label_digest, labels_of, some_of
from nnunet_gmln.scans.cases import channel_names

# A folder within preprocessed data: nnU-Net passes it over, and deletes it when it preprocesses again.
_OUTDATED = ".outdated"


@dataclass(frozen=True)
class TrainingData:
    preprocessed: Path
    raw: Path | None  # a cluster may not have it

    @classmethod
    def named(cls, dataset: str) -> Self:
        raw = workspace.optional_dataset_folder("nnUNet_raw", dataset)
        has_raw = raw is not None and (raw / "dataset.json").is_file()
        return cls(workspace.root("nnUNet_preprocessed") / dataset, raw if has_raw else None)

    @cached_property
    def dataset_json(self) -> dict[str, Any]:
        path = (self.raw or self.preprocessed) / "dataset.json"
        if not path.is_file():
            raise InputError(f"There is no dataset {path.parent.name}. Make one with `nnunet-gmln import`.")
        return read_json(path, dict)

    def cases(self) -> list[str]:
        if "dataset" in self.dataset_json:
            return sorted(self.dataset_json["dataset"])
        labels = self.raw / "labelsTr" if self.raw else self.preprocessed / "gt_segmentations"
        ending = self.dataset_json["file_ending"]
        return sorted(path.name.removesuffix(ending) for path in labels.glob(f"[!.]*{ending}"))

    def prepared_label_file(self, case: str) -> Path:
        """nnU-Net's copy, from when it preprocessed the case."""
        return self.preprocessed / "gt_segmentations" / (case + self.dataset_json["file_ending"])

    def label_file(self, case: str) -> Path:
        """The user's own, or the copy where that is not at hand."""
        copy, listed = self.prepared_label_file(case), self.dataset_json.get("dataset", {}).get(case)
        own = self.raw and self.raw / (
            os.path.expandvars(listed["label"]) if listed else f"labelsTr/{copy.name}"
        )
        return own if own and own.is_file() else copy

    def corrected_cases(self) -> list[str]:
        """Those whose label has changed since it was preprocessed."""
        files = {case: (self.label_file(case), self.prepared_label_file(case)) for case in self.cases()}
        return [
            case
            for case, (own, copy) in files.items()
            if copy.is_file() and not filecmp.cmp(own, copy) and label_digest(own) != label_digest(copy)
        ]

    def basis(self, setup: Setup, split: Mapping[str, Sequence[str]], *, prepared: bool = True) -> Basis:
        """With the labels that training would read now, or else with those that preprocessing would."""
        file = self.prepared_label_file if prepared else self.label_file
        with ThreadPoolExecutor() as readers:
            training, validation = (
                dict(zip(cases, readers.map(label_digest, map(file, cases)), strict=True))
                for cases in (list(map(str, split[side])) for side in ("train", "val"))
            )
        return Basis(setup, training, validation)

    def check_description(self) -> None:
        """nnU-Net copies dataset.json when it plans, and goes by that copy from then on."""
        if not (self.raw and (copy := self.preprocessed / "dataset.json").is_file()):
            return
        planned = read_json(copy, dict)
        for what, read in (("channels", channel_names), ("labels", labels_of)):
            if read(planned) != read(self.dataset_json):
                raise InputError(
                    f"The {what} in {self.raw / 'dataset.json'} changed since the dataset was planned. "
                    "Restore them, or run nnUNetv2_plan_and_preprocess with --clean."
                )

    def check_preprocessed(self, data: Path, command: str) -> None:
        """`data` is one configuration's folder, which `command` writes."""
        self.check_description()
        if corrected := self.corrected_cases():
            raise InputError(
                f"The label of {some_of(corrected)} changed since it was preprocessed. "
                f"Delete {self.preprocessed / 'gt_segmentations'}, and run {command}"
            )
        if is_outdated(data):
            raise InputError(f"{data} was made from labels that have changed since. Run {command}")

    def discard(self, cases: Iterable[str]) -> None:
        """Marks the data of every configuration that has these cases as outdated.

        The copies of their labels go, since nnU-Net replaces a copy only by a file of a later date.
        """
        for case in cases:
            for data in self.preprocessed.iterdir():
                if (data / f"{case}.pkl").is_file():
                    (data / _OUTDATED).mkdir(exist_ok=True)
            self.prepared_label_file(case).unlink()


def is_outdated(data: Path) -> bool:
    return (data / _OUTDATED).exists()
