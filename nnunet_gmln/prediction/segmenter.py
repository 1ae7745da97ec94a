"""One scan in, one mask out, with a model that is loaded once."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from torch import Tensor

from nnunet_gmln.brats.labels import count_labels, translate
from nnunet_gmln.brats.postprocessing import Postprocessing
from nnunet_gmln.brats.record import Record
from nnunet_gmln.errors import InputError
from nnunet_gmln.prediction.ensemble import Ensemble, Progress
from nnunet_gmln.prediction.presets import preset_named
from nnunet_gmln.results.loading import load_model
from nnunet_gmln.runtime.choice import Report
from nnunet_gmln.runtime.hardware import choose_device
from nnunet_gmln.runtime.paths import requested_words
from nnunet_gmln.runtime.setup import prepare_process
from nnunet_gmln.scans.cases import Case, case_from_files, find_cases
from nnunet_gmln.scans.checking import CaseError, Expectations, Scan, read_scan
from nnunet_gmln.scans.volumes import MAX_VOXELS
from nnunet_gmln.user_modules import load_modules

PathName = str | PathLike[str]

_LOG = logging.getLogger("nnunet_gmln")


@dataclass(frozen=True)
class Prepared:
    """A checked scan, preprocessed by nnU-Net."""

    scan: Scan
    image: Tensor
    inside: Tensor  # where the scan is not zero
    properties: dict[str, Any]


@dataclass(frozen=True)
class Segmentation:
    """`mask` and `probabilities` lie like `scan.to_nnunet(orientation)`; `save` restores the input's geometry."""

    scan: Scan
    orientation: str | None
    mask: np.ndarray
    volumes_ml: dict[str, float]
    probabilities: np.ndarray | None
    properties: dict[str, Any]

    def save(self, path: PathName) -> None:
        self.scan.write_mask(self.mask, Path(path), self.orientation)


class Segmenter:
    """Segments scans with the model at `model`, a results folder or a bundle.

    Args:
        preset: "exact" does stock nnU-Net's tiles and mirrors; "fast" does less.
        folds: Default: all that are finished.
        device: Default: the GPU if there is one.
        mirroring: Overrides the preset.
        postprocess: Apply the thresholds that `nnunet-gmln compare` fitted for this model.
        modules: Python files or modules with your own network or trainer. They are imported.
        report: Gets the lines that say how the network runs. Default: the logger "nnunet_gmln".
    """

    def __init__(
        self,
        model: PathName,
        *,
        preset: str = "exact",
        folds: Sequence[str | int] | None = None,
        device: str | None = None,
        mirroring: bool | None = None,
        postprocess: bool = False,
        modules: Sequence[PathName] = (),
        report: Report = _LOG.info,
    ) -> None:
        self.preset = preset_named(preset)
        if mirroring is not None:
            self.preset = replace(self.preset, mirroring=mirroring)
        self.device = choose_device(device)
        requested_words()  # a misspelt one is no fault of a case
        prepare_process(self.device)
        load_modules(modules)
        self.model = load_model(model, folds)
        description = self.model.description
        self._record = Record.of(description.dataset_json)
        self._labels = self.model.plans.get_label_manager(description.dataset_json)
        self.expected = Expectations.of_model(
            description.dataset_json, self.model.configuration.use_mask_for_norm
        )
        if self._record is not None:
            self.expected = Expectations(self.expected.channels, True, self._record.skull_stripped)
        self._orientation = _training_orientation(description.plans["image_reader_writer"], self.expected)
        if postprocess and (description.postprocessing is None or self._record is None):
            raise InputError(
                "This model has no post-processing. `nnunet-gmln compare` fits it on a BraTS dataset."
            )
        self.postprocessing = Postprocessing.from_json(description.postprocessing) if postprocess else None
        self._ensemble = Ensemble(self.model, self.preset, self.device, report)

    def segment(
        self, scan: PathName | Mapping[str, PathName], *, probabilities: bool = False
    ) -> Segmentation:
        """`scan` is one case's folder, or its files by modality. Raises InputError for a bad one."""
        cases = self.find(scan)
        if len(cases) > 1:
            raise InputError(f"{scan} holds {len(cases)} cases. Segment them one by one.")
        prepared = self.prepare(cases[0])
        return self.finish(prepared, self.logits(prepared), probabilities=probabilities)

    def find(self, source: PathName | Mapping[str, PathName]) -> list[Case]:
        if isinstance(source, Mapping):
            return [case_from_files({modality: Path(path) for modality, path in source.items()})]
        cases = find_cases(Path(source), self.expected.channels)
        return [
            case for case in cases if case.channels or not case.labels
        ] or cases  # stray labels are no cases

    def prepare(self, case: Case) -> Prepared:
        scan, configuration = read_scan(case, self.expected), self.model.configuration
        resampled = prod(scan.grid.size) * prod(scan.grid.spacing) / prod(configuration.spacing)
        if resampled > MAX_VOXELS:
            problem = (
                f"at the model's spacing it has {resampled:.2g} voxels, over the limit of {MAX_VOXELS:,}"
            )
            raise CaseError(
                case.name, [f"{case.folder}: {problem}; is its voxel size, {scan.grid.spacing}, right?"]
            )
        array, properties = scan.to_nnunet(self._orientation)
        image, labels, properties = configuration.preprocessor_class(verbose=False).run_case_npy(
            array, None, properties, self.model.plans, configuration, self.model.description.dataset_json
        )
        return Prepared(
            scan,
            torch.from_numpy(np.ascontiguousarray(image, np.float32)),
            torch.from_numpy(labels[0] >= 0),
            properties,
        )

    def logits(self, prepared: Prepared, progress: Progress | None = None, cases: int = 1) -> Tensor:
        try:
            return self._ensemble.logits(prepared.image, prepared.inside, progress, cases).logits
        except InputError as error:
            raise CaseError(prepared.scan.name, [str(error)]) from None
        except torch.OutOfMemoryError:
            raise CaseError(
                prepared.scan.name, ["one tile does not fit the GPU's memory; use --device cpu"]
            ) from None

    def finish(self, prepared: Prepared, logits: Tensor, *, probabilities: bool = False) -> Segmentation:
        result = convert_predicted_logits_to_segmentation_with_correct_shape(
            logits,
            self.model.plans,
            self.model.configuration,
            self._labels,
            prepared.properties,
            return_probabilities=probabilities,
            num_threads_torch=torch.get_num_threads(),
        )
        mask, maps = result if probabilities else (result, None)
        voxel_ml = prepared.scan.grid.voxel_ml
        if self.postprocessing is not None and self._record is not None:
            mask = self.postprocessing.apply(mask, self._record, voxel_ml)
        counts = count_labels(mask)
        volumes = {
            name: voxel_ml * sum(counts.get(int(value), 0) for value in np.atleast_1d(values))
            for name, values in self.model.description.dataset_json["labels"].items()
            if name not in ("background", "ignore")
        }
        if self._record is not None:
            mask = translate(mask, self._record.edition_labels)
        return Segmentation(prepared.scan, self._orientation, mask, volumes, maps, prepared.properties)


def _training_orientation(reader: str, expected: Expectations) -> str | None:
    """How the training scans lay in memory; None if nothing is known but that they were read as stored."""
    if not reader.startswith(("SimpleITKIO", "NibabelIO")):
        raise InputError(f"The model reads its images with {reader}. Use nnUNetv2_predict for it.")
    if reader.endswith("WithReorient"):
        return "RAS"
    return "LPS" if expected.brain else None  # as BraTS is distributed
