"""Reads the channels of a case and checks them against what a dataset or a model expects."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import atomic
from nnunet_gmln.scans import brain
from nnunet_gmln.scans.cases import Case, Source, channel_keys, channel_names
from nnunet_gmln.scans.grid import Grid
from nnunet_gmln.scans.names import MODALITIES, modality_of, stem
from nnunet_gmln.scans.volumes import Volume, read_volumes, write_volume

_Candidate = TypeVar("_Candidate", Path, Source)
_MIN_COVERAGE = 0.25  # Of the fullest channel. Real FLAIR scans can miss a third of the brain.


class CaseError(InputError):
    """Everything that is wrong with one case."""

    def __init__(self, case: str, problems: Sequence[str]) -> None:
        super().__init__(case, problems)
        self.case, self.problems = case, list(dict.fromkeys(problems))

    def __str__(self) -> str:
        return "\n".join(f"{self.case}: {problem}" for problem in self.problems)


@dataclass(frozen=True)
class Expectations:
    channels: tuple[str, ...] = MODALITIES
    brain: bool = True  # Whether the checks for brain MRI apply.
    skull_stripped: bool | None = True  # None accepts both.

    @classmethod
    def of_model(cls, dataset_json: Mapping[str, Any], use_mask_for_norm: Sequence[bool] = ()) -> Self:
        """For a dataset that we did not import. `use_mask_for_norm`, from the plans, reveals skull stripping."""
        channels = channel_names(dataset_json)
        modalities = {modality_of(channel) for channel in channels}
        if None not in modalities and any(use_mask_for_norm):
            return cls(channels, True, True)
        return cls(channels, modalities == set(MODALITIES), None)


@dataclass(frozen=True)
class Scan:
    """Checked channels on one grid, in the storage order that most of their files have."""

    name: str
    channels: Sequence[np.ndarray]  # each [z, y, x], in the type of its file
    template: Volume  # the channel whose geometry the others share
    skull_stripped: bool | None = None  # None unless it is brain MRI

    @property
    def grid(self) -> Grid:
        return self.template.grid

    def to_nnunet(self, orientation: str | None = "RAS") -> tuple[np.ndarray, dict[str, Any]]:
        """What SimpleITKIOWithReorient reads from a clean copy; with None, what SimpleITKIO reads."""
        grid = self._oriented(orientation)
        array = np.empty((len(self.channels), *grid.size[::-1]), np.float32)
        for index, voxels in enumerate(self.channels):
            array[index] = self.grid.reorder(voxels, grid)
        geometry: dict[str, Any] = {
            "spacing": grid.spacing,
            "origin": grid.origin,
            "direction": grid.direction,
        }
        if orientation:
            geometry["original_orientation"] = self.grid.orientation
        return array, {"sitk_stuff": geometry, "spacing": list(grid.spacing[::-1])}

    def write_mask(self, mask: np.ndarray, path: Path, orientation: str | None = "RAS") -> None:
        """Atomically writes a mask that lies like `to_nnunet(orientation)`, with the input's geometry."""
        grid = self._oriented(orientation)
        if mask.shape != grid.size[::-1]:
            raise ValueError(f"A mask of shape {mask.shape} does not fit {grid}.")
        stored = grid.reorder(mask.astype(np.min_scalar_type(int(mask.max())), copy=False), self.grid)
        with atomic(path) as draft:
            write_volume(draft, stored, self.template)

    def _oriented(self, orientation: str | None) -> Grid:
        return self.grid.oriented(orientation) if orientation else self.grid


def read_scan(case: Case, expected: Expectations) -> Scan:
    """Raises CaseError, with all problems of the first stage that has any: files, grids, content."""
    volumes = _read_channels(case, expected.channels)
    paths = [case.channels[key][0].path for key in channel_keys(expected.channels)]
    template = max(volumes, key=lambda volume: sum(_same_storage(volume, other) for other in volumes))
    _raise_any(
        case,
        [
            f"{path}: lies on another grid ({volume.grid}) than the other channels ({template.grid})"
            for path, volume in zip(paths, volumes, strict=True)
            if not volume.grid.matches(template.grid)
        ],
    )
    scan = Scan(
        case.name, [volume.grid.reorder(volume.voxels, template.grid) for volume in volumes], template
    )
    return _check_brain(case, scan, paths, expected) if expected.brain else scan


def read_only_candidate(
    candidates: Sequence[_Candidate], role: str, read: Callable[[_Candidate], Volume]
) -> Volume:
    """Reads the file for one role. Equal copies of one name, as `x.nii` beside `x.nii.gz`, count once."""
    paths = [each.path if isinstance(each, Source) else each for each in candidates]
    first = read(candidates[0])
    copies = (
        other.grid == first.grid and np.array_equal(other.voxels, first.voxels)
        for other in map(read, candidates[1:])
    )
    if len({stem(path).casefold() for path in paths}) > 1 or not all(copies):
        raise InputError(f"{' and '.join(map(str, paths))}: {len(paths)} candidates for {role}; keep one")
    return first


def _read_channels(case: Case, channels: Sequence[str]) -> list[Volume]:
    read_file = cache(read_volumes)

    def read(source: Source) -> Volume:
        found = read_file(source.path)
        count = 1 if source.volume is None else len(case.channels)
        if len(found) != count:
            raise InputError(f"{source.path}: holds {len(found)} volumes instead of {count}")
        return found[source.volume or 0]

    volumes, missing, problems = [], [], list(case.problems)
    for channel, key in zip(channels, channel_keys(channels), strict=True):
        if key not in case.channels:
            missing.append(channel)
            continue
        try:
            volume = read_only_candidate(case.channels[key], channel, read)
        except InputError as error:
            problems.append(str(error))
            continue
        if (value := volume.voxels.min()) == volume.voxels.max():
            problems.append(f"{case.channels[key][0].path}: {channel} is empty (all voxels are {value:g})")
        volumes.append(volume)
    if missing:
        problems.append(f"{case.folder}: the file for {', '.join(missing)} is missing")
    _raise_any(case, problems)
    return volumes


def _same_storage(first: Volume, second: Volume) -> bool:
    return first.grid.orientation == second.grid.orientation and first.grid.matches(second.grid)


def _check_brain(case: Case, scan: Scan, paths: Sequence[Path], expected: Expectations) -> Scan:
    backgrounds = [brain.background_of(voxels) for voxels in scan.channels]
    channels = brain.zero_backgrounds(scan.channels, backgrounds)
    signs = [
        "its background is noisy"
        if background is None
        else brain.sign_of_skull(voxels, scan.grid, is_t1=modality_of(name) == "T1")
        for name, voxels, background in zip(expected.channels, channels, backgrounds, strict=True)
    ]
    stripped = not any(signs)
    if expected.skull_stripped:
        _raise_any(
            case,
            [
                f"{path}: is not skull-stripped ({sign}); remove the skull and set the background to zero"
                for path, sign in zip(paths, signs, strict=True)
                if sign
            ],
        )
    if expected.skull_stripped is False and stripped:
        _raise_any(case, [f"{paths[0]}: is skull-stripped, but the model was trained on whole heads"])
    if stripped:
        filled = [np.count_nonzero(voxels != 0) for voxels in channels]
        _raise_any(
            case,
            [
                f"{path}: is nearly empty (it covers {count / max(filled):.0%} of the brain)"
                for path, count in zip(paths, filled, strict=True)
                if count < _MIN_COVERAGE * max(filled)
            ],
        )
    return replace(scan, channels=channels, skull_stripped=stripped)


def _raise_any(case: Case, problems: Sequence[str]) -> None:
    if problems:
        raise CaseError(case.name, problems)
