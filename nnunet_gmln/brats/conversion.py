"""Checks one case and writes it in nnU-Net's raw format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnunet_gmln.brats import labels
from nnunet_gmln.brats.contrast import label_brightness
from nnunet_gmln.brats.editions import Edition, Tissue
from nnunet_gmln.brats.record import consecutive_labels
from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.cases import Case
from nnunet_gmln.scans.checking import CaseError, Expectations, Scan, read_only_candidate, read_scan
from nnunet_gmln.scans.volumes import Volume, write_volume


@dataclass(frozen=True)
class Converted:
    name: str
    skull_stripped: bool | None
    labelled: bool = False
    label_ml: Mapping[int, float] = field(default_factory=dict)  # by the edition's values
    brightness: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Converter:
    dataset: Path
    edition: Edition
    expected: Expectations
    table: Mapping[int, int]  # from stored label values to the edition's
    trust_voxel_order: bool

    def __call__(self, case: Case) -> Converted:
        scan, label = self._read(case)
        images = "imagesTs" if label is None else "imagesTr"
        for index, voxels in enumerate(scan.channels):
            self._write(f"{images}/{case.name}_{index:04}", voxels, scan)
        if label is None:
            return Converted(case.name, scan.skull_stripped)
        stored = labels.translate(label, consecutive_labels(self.edition)).astype(np.uint8, copy=False)
        self._write(f"labelsTr/{case.name}", stored, scan)
        volumes = {value: count * scan.grid.voxel_ml for value, count in labels.count_labels(label).items()}
        brightness = {}
        if "T1ce" in self.expected.channels and Tissue.ENHANCING in self.edition.labels:
            brightness = label_brightness(scan.channels[self.expected.channels.index("T1ce")], label)
        return Converted(case.name, scan.skull_stripped, True, volumes, brightness)

    def _read(self, case: Case) -> tuple[Scan, np.ndarray | None]:
        problems, scan, placed = [], None, None
        try:
            scan = read_scan(case, self.expected)
        except CaseError as error:
            problems += error.problems
        try:
            label = self._read_label(case) if case.labels else None
            if scan and label:
                placed = self._place(label, scan, str(case.labels[0]))
        except InputError as error:
            problems.append(str(error))
        if problems or scan is None:
            raise CaseError(case.name, problems)
        return scan, placed

    def _read_label(self, case: Case) -> Volume:
        label = read_only_candidate(case.labels, "the label", labels.read_labels)
        fix = "check --edition, or map it with --relabel"
        labels.check_values(
            label.voxels, self.table, str(case.labels[0]), f"edition {self.edition.name}", fix
        )
        return Volume(labels.translate(label.voxels, self.table), label.grid)

    def _place(self, label: Volume, scan: Scan, source: str) -> np.ndarray:
        voxels = labels.on_grid(
            label, scan.grid, source, "the images", trust_voxel_order=self.trust_voxel_order
        )
        tumour = np.unravel_index(np.flatnonzero(voxels != 0), voxels.shape)
        outside = np.logical_and.reduce([channel[tumour] == 0 for channel in scan.channels])
        if outside.sum() > outside.size / 2:
            raise InputError(f"{source}: {outside.mean():.0%} of the tumour lies outside the scanned brain")
        return voxels

    def _write(self, name: str, voxels: np.ndarray, scan: Scan) -> None:
        path = self.dataset / f"{name}.nii.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_volume(path, voxels, scan.template)
