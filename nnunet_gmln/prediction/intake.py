"""From a case's files, or images in memory, to a checked scan that suits one model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np

from nnunet_gmln.brats.record import Record
from nnunet_gmln.errors import InputError
from nnunet_gmln.results.model import Model
from nnunet_gmln.scans.cases import Case, channel_keys
from nnunet_gmln.scans.checking import CaseError, Given, Scan, check_scan, missing_channels, read_channels
from nnunet_gmln.scans.expectations import Expectations
from nnunet_gmln.scans.names import modality_of, standard_name
from nnunet_gmln.scans.raw import RawScan, prepare_raw
from nnunet_gmln.scans.volumes import MAX_VOXELS, Image, Volume, as_volume

_TRAIN_FOR_MISSING = (
    "this model needs every channel. To train one that does not, derive plans with "
    "`nnunet-gmln plans DATASET hmnet --set channel_dropout=0.4`"
)


@dataclass(frozen=True)
class Admitted:
    scan: Scan
    raw: RawScan | None  # how it was made from the scanner's images


class Intake:
    def __init__(self, model: Model, *, raw: bool, trust: bool) -> None:
        dataset_json, plans = model.description.dataset_json, model.description.plans
        self._spacing, self._raw = model.configuration.spacing, raw
        usual_voxel = np.array(plans.get("original_median_spacing_after_transp", self._spacing))
        usual_side = (usual_voxel * plans.get("original_median_shape_after_transp", 0)).max()
        expected = Expectations.of_model(
            dataset_json, model.configuration.use_mask_for_norm, usual_side or None
        )
        if record := Record.of(dataset_json):
            expected = replace(
                expected, brain=True, skull_stripped=record.skull_stripped, appearance=record.appearance
            )
        self.expected = replace(
            expected,
            coarsest_voxel_mm=max(*usual_voxel, *self._spacing),
            channels_may_be_missing=model.accepts_missing_channels,
            trust=trust,
        )
        if raw and not expected.brain:
            raise InputError("Only scans for a model of brain MRI can be prepared from the scanner's.")

    def from_case(self, case: Case) -> Admitted:
        if case.brain_mask and not self._raw:
            raise CaseError(case.name, [f"{case.brain_mask}: a brain mask is applied only with --raw"])
        try:
            given = read_channels(case, self.expected)
        except CaseError as error:
            incomplete = (
                0 < len(missing_channels(list(case.channels), self.expected)) < len(self.expected.channels)
            )
            raise CaseError(case.name, error.problems + [_TRAIN_FOR_MISSING] * incomplete) from None
        return self._admit(case.name, given, case.brain_mask)

    def from_images(self, images: Mapping[str, Image]) -> Admitted:
        name, keys = "scan", channel_keys(self.expected.channels)
        given: dict[int, tuple[str, Volume]] = {}
        for channel, image in images.items():
            if standard_name(channel) in keys:
                index = keys.index(standard_name(channel))
                if index in given:
                    raise CaseError(name, [f"{given[index][0]} and {channel} name one channel"])
                try:
                    given[index] = (channel, as_volume(image))
                except InputError as error:
                    raise CaseError(name, [f"{channel}: {error}"]) from None
            elif not modality_of(channel):
                raise CaseError(
                    name, [f"{channel}: the model's channels are {', '.join(self.expected.channels)}"]
                )
        if missing := missing_channels([keys[index] for index in given], self.expected):
            raise CaseError(name, [f"{', '.join(missing)} is missing", _TRAIN_FOR_MISSING])
        return self._admit(name, given, None)

    def _admit(self, name: str, given: Given, brain_mask: Path | None) -> Admitted:
        expected, raw = self.expected, None
        if expected.channels_may_be_missing:  # People fill the place of a missing scan with a blank one.
            given = {index: each for index, each in given.items() if each[1].voxels.any()} or given
        if self._raw:
            strip = expected.skull_stripped is not False
            try:
                raw = prepare_raw(
                    given, expected.channels, strip=strip, brain_mask=brain_mask, trust=expected.trust
                )
            except InputError as error:
                raise CaseError(name, [str(error)]) from None
        scan = check_scan(name, raw.given if raw else given, expected)
        resampled = prod(scan.grid.size) * prod(scan.grid.spacing) / prod(self._spacing)
        if not 1 < resampled <= MAX_VOXELS:
            source = next(iter(given.values()))[0]
            problem = f"at the model's spacing it has {resampled:.2g} voxels, and the limit is {MAX_VOXELS:,}"
            raise CaseError(name, [f"{source}: {problem}; is its voxel size, {scan.grid.spacing}, right?"])
        return Admitted(scan, raw)
