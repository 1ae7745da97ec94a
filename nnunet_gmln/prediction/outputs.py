"""An output folder that a rerun can trust: each mask has a receipt of what made it."""

import pickle
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import atomic, csv_text, read_json, write_json, write_text
from nnunet_gmln.prediction.segmenter import Segmentation, Segmenter
from nnunet_gmln.scans.cases import Case
from nnunet_gmln.scans.checking import CaseError

VOLUMES_FILE = "volumes.csv"

_RECEIPTS = ".receipts"
_RECEIPT_FORMAT = 1


class OutputFolder:
    def __init__(
        self, folder: Path, segmenter: Segmenter, *, probabilities: bool, overlays: bool, overwrite: bool
    ) -> None:
        self.folder, self.probabilities = folder, probabilities
        self._overlays, self._overwrite = overlays, overwrite
        self._endings = [
            ".nii.gz",
            *([".npz", ".pkl"] if probabilities else []),
            *([".png"] if overlays else []),
        ]
        self._description = segmenter.model.description
        self._settings = {
            "format": _RECEIPT_FORMAT,
            "model": segmenter.model.fingerprint,
            "preset": asdict(segmenter.preset),
            "postprocessing": segmenter.postprocessing and segmenter.postprocessing.to_json(),
        }
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / VOLUMES_FILE).exists() and not (folder / _RECEIPTS).is_dir() and not overwrite:
            raise InputError(
                f"{folder / VOLUMES_FILE} is not ours. Choose another folder, or pass --overwrite."
            )
        if probabilities:  # nnUNetv2_ensemble looks for them here
            for name, content in (
                ("plans.json", self._description.plans),
                ("dataset.json", self._description.dataset_json),
            ):
                if overwrite or not (folder / name).exists():
                    write_json(folder / name, content)

    def is_done(self, case: Case) -> bool:
        """Raises CaseError if predicting the case would destroy something."""
        paths = [self._path(case.name, ending) for ending in self._endings]
        existing = [path for path in paths if path.exists()]
        if inputs := {path.resolve() for path in existing} & set(_input_files(case)):
            raise CaseError(case.name, [f"{inputs.pop()}: is an input; choose another output folder"])
        if not existing or self._overwrite:
            return False
        receipt = self._receipt(case.name)
        if receipt.get("settings") != self._settings or receipt["inputs"].keys() != _signature(case).keys():
            origin = "from another model, preset or input file" if receipt else "and is not ours"
            raise CaseError(
                case.name, [f"{existing[0]}: exists {origin}; choose another folder, or pass --overwrite"]
            )
        return receipt["inputs"] == _signature(case) and existing == paths

    def write(self, case: Case, segmentation: Segmentation) -> None:
        """The mask comes last, so a case that has one is complete."""
        earlier = self._receipt(case.name).get("endings", [])
        for ending in (".nii.gz", *earlier):
            self._path(case.name, ending).unlink(missing_ok=True)
        receipt = {
            "settings": self._settings,
            "inputs": _signature(case),
            "endings": self._endings,
            "volumes_ml": segmentation.volumes_ml,
        }
        write_json(self.folder / _RECEIPTS / f"{case.name}.json", receipt)
        if segmentation.probabilities is not None:
            with atomic(self._path(case.name, ".npz")) as draft:
                np.savez_compressed(draft, probabilities=segmentation.probabilities)
            with atomic(self._path(case.name, ".pkl")) as draft:
                draft.write_bytes(pickle.dumps(segmentation.properties))
        if self._overlays:
            from nnunet_gmln.prediction.overlay import write_overlay  # matplotlib is slow to import

            write_overlay(segmentation, self._path(case.name, ".png"))
        segmentation.save(self._path(case.name, ".nii.gz"))

    def write_volumes(self, *, without: Mapping[str, Any]) -> None:
        """A row for every mask of ours in the folder, also from earlier runs."""
        names = sorted(path.stem for path in (self.folder / _RECEIPTS).glob("*.json"))
        rows = [
            {"case": name} | {f"{k}_ml": f"{v:.3f}" for k, v in self._receipt(name)["volumes_ml"].items()}
            for name in names
            if name not in without and self._path(name, ".nii.gz").exists()
        ]
        if names:
            write_text(self.folder / VOLUMES_FILE, csv_text(rows, [] if rows else ["case"]))

    def _path(self, case: str, ending: str) -> Path:
        return self.folder / f"{case}{ending}"

    def _receipt(self, case: str) -> dict[str, Any]:
        path = self.folder / _RECEIPTS / f"{case}.json"
        return read_json(path, dict) if path.is_file() else {}


def _input_files(case: Case) -> list[Path]:
    return [source.path.resolve() for sources in case.channels.values() for source in sources]


def _signature(case: Case) -> dict[str, list[int]]:
    return {
        str(path): [path.stat().st_size, path.stat().st_mtime_ns]
        for path in _input_files(case)
        if path.exists()
    }
