"""Checks one case and writes it in nnU-Net's raw format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nnunet_gmln.brats import labels
from nnunet_gmln.brats.contrast import label_brightness
from nnunet_gmln.brats.editions import Edition, Tissue
from nnunet_gmln.brats.record import consecutive_labels
from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.appearance import Looks
from nnunet_gmln.scans.cases import Case
from nnunet_gmln.scans.checking import CaseError, Scan, read_only_candidate, read_scan
from nnunet_gmln.scans.expectations import Expectations
from nnunet_gmln.scans.volumes import Volume, write_volume

_FILLS_THE_BRAIN = 0.6  # The largest real tumours take a quarter of it.
_TYPICAL_BRAIN_ML = 1400  # which stands in where the scan has a skull


@dataclass(frozen=True)
class Converted:
    name: str
    skull_stripped: bool | None
    flags: Sequence[str]
    repairs: Sequence[str]
    looks: Looks | None
    thumbnail: np.ndarray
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
        converted = Converted(
            case.name, scan.skull_stripped, scan.flags, scan.repairs, scan.looks, scan.thumbnail
        )
        if label is None:
            return converted
        stored = labels.translate(label, consecutive_labels(self.edition)).astype(np.uint8, copy=False)
        self._write(f"labelsTr/{case.name}", stored, scan)
        volumes = {value: count * scan.grid.voxel_ml for value, count in labels.count_labels(label).items()}
        brightness = {}
        if "T1ce" in self.expected.channels and Tissue.ENHANCING in self.edition.labels:
            brightness = label_brightness(scan.channels[self.expected.channels.index("T1ce")], label)
        return replace(converted, labelled=True, label_ml=volumes, brightness=brightness)

    def _read(self, case: Case) -> tuple[Scan, np.ndarray | None]:
        problems, scan, placed, kind = [], None, None, CaseError
        try:
            scan = read_scan(case, self.expected)
        except CaseError as error:
            problems, kind = error.problems, type(error)
        try:
            label = self._read_label(case) if case.labels else None
            if scan and label:
                placed = self._place(label, scan, str(case.labels[0]))
        except InputError as error:
            problems.append(str(error))
        if problems or scan is None:
            raise kind(case.name, problems)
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
        brain = min(
            max(int(np.count_nonzero(each)) for each in scan.channels), _TYPICAL_BRAIN_ML / scan.grid.voxel_ml
        )
        if outside.size > _FILLS_THE_BRAIN * brain:
            millilitres = outside.size * scan.grid.voxel_ml
            raise InputError(
                f"{source}: fills the brain ({millilitres:,.0f} mL), so it is a brain mask, not a tumour"
            )
        return voxels

    def _write(self, name: str, voxels: np.ndarray, scan: Scan) -> None:
        path = self.dataset / f"{name}.nii.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        # nnU-Net cannot read a header with a shear, however tiny.
        write_volume(path, voxels, replace(scan.template, header=None) if scan.grid.slack else scan.template)
