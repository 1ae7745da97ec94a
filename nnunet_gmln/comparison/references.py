"""A cross-validation's reference labels and scans, as they are now."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

from nnunet_gmln import workspace
from nnunet_gmln.comparison.cache import Cache
from nnunet_gmln.comparison.illustrations import Scans
from nnunet_gmln.comparison.runs import Run
from nnunet_gmln.errors import InputError
from nnunet_gmln.results.basis import label_digest, labels_of, relabelled, some_of
from nnunet_gmln.results.folder import RunFolder
from nnunet_gmln.results.training_data import TrainingData
from nnunet_gmln.scans.cases import Source, channel_names


@dataclass(frozen=True)
class References(TrainingData):
    """A laptop may hold the results and the labels alone."""

    run: RunFolder

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        name = run.path.parent.name
        raw, preprocessed = (workspace.optional_dataset_folder(root, name) for root in workspace.FOLDERS[:2])
        raw = raw if raw and raw.is_dir() else None
        if not (folder := preprocessed if preprocessed and preprocessed.is_dir() else raw):
            raise InputError(
                f"The reference labels of {name} are neither in nnUNet_preprocessed (gt_segmentations) "
                "nor in nnUNet_raw (labelsTr)."
            )
        found = cls(folder, raw, run)
        if labels_of(found.dataset_json) != labels_of(run.dataset_json):
            raise InputError(
                f"{raw or folder} now declares other labels than {run.path.name} was trained with. "
                "Restore the dataset, or train anew."
            )
        return found

    @cached_property
    def dataset_json(self) -> dict[str, Any]:
        is_there = ((self.raw or self.preprocessed) / "dataset.json").is_file()
        return super().dataset_json if is_there else self.run.dataset_json

    def scans(self, case: str) -> Scans:
        ending, channels = self.dataset_json["file_ending"], channel_names(self.dataset_json)
        images = (self.raw or self.preprocessed) / "imagesTr"
        return {name: Source(images / f"{case}_{index:04d}{ending}") for index, name in enumerate(channels)}

    def notes(self, runs: Sequence[Run], cache: Cache) -> list[str]:
        """On labels that are no longer those that the runs were trained on."""
        bases = [basis for run in runs for fold in run.finished if (basis := fold.basis())]
        now, corrected = {}, set()
        for case in set().union(*(basis.training for basis in bases)):
            with suppress(InputError):  # which scoring reports
                path = self.label_file(case)
                now[case] = cache.get(f"label/{case}", [path], partial(label_digest, path))
        with suppress(InputError):
            corrected.update(self.corrected_cases())
        if not (corrected := corrected.union(*(relabelled(basis.training, now) for basis in bases))):
            return []
        return [
            f"Labels changed after training or preprocessing: {some_of(corrected)}. "
            "The scores are against the new ones."
        ]
