"""One scan in, one mask out, with a model that is loaded once."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from torch import Tensor

from nnunet_gmln.brats.labels import translate
from nnunet_gmln.brats.postprocessing import Postprocessing
from nnunet_gmln.brats.record import Record
from nnunet_gmln.errors import InputError
from nnunet_gmln.prediction.ensemble import Ensemble, EnsembleOutput, Progress
from nnunet_gmln.prediction.intake import Admitted, Intake
from nnunet_gmln.prediction.label_scheme import LabelScheme, volumes_ml
from nnunet_gmln.prediction.layout import Layout
from nnunet_gmln.prediction.presets import preset_named
from nnunet_gmln.prediction.segmentation import Segmentation
from nnunet_gmln.results.loading import load_model
from nnunet_gmln.runtime.choice import Report
from nnunet_gmln.runtime.hardware import choose_device
from nnunet_gmln.runtime.paths import requested_words
from nnunet_gmln.runtime.setup import prepare_process
from nnunet_gmln.scans.cases import Case, case_from_files, find_cases
from nnunet_gmln.scans.checking import CaseError
from nnunet_gmln.scans.names import modality_of
from nnunet_gmln.scans.volumes import Image
from nnunet_gmln.user_modules import load_modules

PathName = str | PathLike[str]

_LOG = logging.getLogger("nnunet_gmln")
_FOLDS_DISAGREE = 0.7  # Dice between their own masks


@dataclass(frozen=True)
class Prepared:
    """A checked scan, preprocessed by nnU-Net."""

    admitted: Admitted
    image: Tensor
    inside: Tensor  # where the scan is not zero
    properties: dict[str, Any]


class Segmenter:
    """Segments scans with the model at `model`, a results folder or a bundle.

    Args:
        preset: "exact" does stock nnU-Net's tiles and mirrors; "fast" does less.
        folds: Default: all that are finished.
        device: Default: the GPU if there is one.
        mirroring: Overrides the preset.
        postprocess: Apply the thresholds that `nnunet-gmln compare` fitted for this model.
        labels: The edition whose label values masks get, or "nnunet". Default: those of the training data.
        raw: Scans are as they left the scanner, so register them and remove the skull first.
        trust_scans: Segment a scan that would be refused for what it shows, and flag it.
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
        labels: str | None = None,
        raw: bool = False,
        trust_scans: bool = False,
        modules: Sequence[PathName] = (),
        report: Report = _LOG.info,
    ) -> None:
        self.preset, self.raw = preset_named(preset), raw
        if mirroring is not None:
            self.preset = replace(self.preset, mirroring=mirroring)
        self.device = choose_device(device)
        requested_words()  # a misspelt one is no fault of a case
        prepare_process(self.device)
        load_modules(modules)
        self.model = load_model(model, folds)
        description = self.model.description
        self._record = Record.of(description.dataset_json)
        self._label_manager = self.model.plans.get_label_manager(description.dataset_json)
        self.usual_scheme = LabelScheme.of(description.dataset_json)
        self.scheme = LabelScheme.of(description.dataset_json, labels and labels.lower())
        self.intake = Intake(self.model, raw=raw, trust=trust_scans)
        self.expected = self.intake.expected
        self.layout = Layout.of(description.plans["image_reader_writer"], is_brain=self.expected.brain)
        if postprocess and (description.postprocessing is None or self._record is None):
            raise InputError(
                "This model has no post-processing. `nnunet-gmln compare` fits it on a BraTS dataset."
            )
        self.postprocessing = Postprocessing.from_json(description.postprocessing) if postprocess else None
        self._ensemble = Ensemble(self.model, self.preset, self.device, report)

    def segment(
        self, scan: PathName | Mapping[str, PathName] | Mapping[str, Image], *, probabilities: bool = False
    ) -> Segmentation:
        """`scan` is one case's folder, or its files or images by modality. Raises InputError for a bad one.

        An image is SimpleITK's, nibabel's, or a pair of an array [x, y, z] and its affine.
        """
        given: Any = scan
        in_memory = isinstance(scan, Mapping) and not any(
            isinstance(each, str | PathLike) for each in scan.values()
        )
        if in_memory:
            admitted = self.intake.from_images(given)
        elif len(cases := self.find(given)) == 1:
            admitted = self.intake.from_case(cases[0])
        else:
            raise InputError(f"{scan} holds {len(cases)} cases. Segment them one by one.")
        x_first = {not isinstance(each, sitk.Image) for each in given.values()} if in_memory else {False}
        if len(x_first) > 1:
            raise InputError(
                "SimpleITK and nibabel order their axes differently. Give all channels in one form."
            )
        prepared = self.prepare(admitted)
        result = self.finish(prepared, self.run(prepared), probabilities=probabilities)
        if not x_first.pop():
            return result
        maps = None if result.probabilities is None else result.probabilities.transpose(0, 3, 2, 1)
        return replace(result, probabilities=maps, x_first=True)

    def find(self, source: PathName | Mapping[str, PathName]) -> list[Case]:
        if isinstance(source, Mapping):
            if not all(isinstance(path, str | PathLike) for path in source.values()):
                raise InputError("Give all channels as files, or all as images.")
            return [case_from_files({modality: Path(path) for modality, path in source.items()})]
        cases = find_cases(Path(source), self.expected.channels)
        return [case for case in cases if case.channels or case.problems or not case.labels] or cases

    def prepare(self, admitted: Admitted) -> Prepared:
        array, properties = self.layout.for_network(admitted.scan)
        configuration = self.model.configuration
        image, labels, properties = configuration.preprocessor_class(verbose=False).run_case_npy(
            array, None, properties, self.model.plans, configuration, self.model.description.dataset_json
        )
        image[list(admitted.scan.absent)] = 0
        tensors = (np.ascontiguousarray(image, np.float32), labels[0] >= 0)
        return Prepared(admitted, torch.from_numpy(tensors[0]), torch.from_numpy(tensors[1]), properties)

    def run(self, prepared: Prepared, progress: Progress | None = None, cases: int = 1) -> EnsembleOutput:
        name = prepared.admitted.scan.name
        try:
            return self._ensemble.logits(prepared.image, prepared.inside, progress, cases)
        except InputError as error:
            raise CaseError(name, [str(error)]) from None
        except torch.OutOfMemoryError:
            raise CaseError(name, ["one tile does not fit the GPU's memory; use --device cpu"]) from None

    def finish(
        self, prepared: Prepared, output: EnsembleOutput, *, probabilities: bool = False
    ) -> Segmentation:
        scan, raw = prepared.admitted.scan, prepared.admitted.raw
        result = convert_predicted_logits_to_segmentation_with_correct_shape(
            output.logits,
            self.model.plans,
            self.model.configuration,
            self._label_manager,
            prepared.properties,
            return_probabilities=probabilities,
            num_threads_torch=torch.get_num_threads(),
        )
        mask, maps = result if probabilities else (result, None)
        if self.postprocessing is not None and self._record is not None:
            mask = self.postprocessing.apply(mask, self._record, scan.grid.voxel_ml)

        def as_input(array: np.ndarray) -> np.ndarray:
            array = self.layout.as_input(array, scan.grid)
            return raw.to_template(array) if raw else array

        mask = as_input(translate(mask, self.scheme.table))
        labels = replace(raw.template if raw else scan.template, voxels=mask, edition=self.scheme.edition)
        volumes = volumes_ml(mask, self.scheme.regions, labels.grid.voxel_ml)
        flags = self._flags(prepared.admitted, output)
        return Segmentation(labels, None if maps is None else as_input(maps), volumes, flags, scan.repairs)

    def _flags(self, admitted: Admitted, output: EnsembleOutput) -> tuple[str, ...]:
        flags = [*admitted.scan.flags, *(admitted.raw.flags if admitted.raw else ())]
        if any(modality_of(self.expected.channels[index]) == "T1ce" for index in admitted.scan.absent):
            flags.append("without T1ce, the volumes of the enhancing tumour and the core are unreliable")
        if output.fold_agreement is not None and output.fold_agreement < _FOLDS_DISAGREE:
            flags.append(f"the folds disagree (Dice {output.fold_agreement:.2f} between their masks)")
        return (*flags, *(f"the model's {caution}" for caution in self.model.cautions))
