"""Reads the channels of a case and checks them against what a dataset or a model expects."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans import nifti
from nnunet_gmln.scans.appearance import Looks
from nnunet_gmln.scans.cases import TABLE_HINT, Case, Source, channel_keys
from nnunet_gmln.scans.content import Inspection, Verdict
from nnunet_gmln.scans.dicom_volumes import read_series
from nnunet_gmln.scans.expectations import Expectations
from nnunet_gmln.scans.grid import Grid
from nnunet_gmln.scans.names import stem
from nnunet_gmln.scans.volumes import Volume, read_volumes

ON_TRUST = "accepted on trust, though "

Given = Mapping[int, tuple[str, Volume]]  # by the channel's index: where it came from, and what it holds


class CaseError(InputError):
    """Everything that is wrong with one case."""

    def __init__(self, case: str, problems: Sequence[str]) -> None:
        super().__init__(case, problems)
        self.case, self.problems = case, list(dict.fromkeys(problems))

    def __str__(self) -> str:
        return "\n".join(f"{self.case}: {problem}" for problem in self.problems)


class DoubtfulScan(CaseError):
    """A refusal for what the images show, which `Expectations.trust` overrides."""


def advice_on(errors: Iterable[Exception]) -> str:
    doubtful = any(isinstance(error, DoubtfulScan) for error in errors)
    return "\nIf you have looked at a scan and it is right, --trust-scans accepts it with a flag." * doubtful


def as_case_error(case: str, error: Exception) -> CaseError:
    """Whatever stops one case, without the traceback that would keep its voxels alive."""
    if isinstance(error, CaseError):
        return type(error)(error.case, error.problems)
    foreseen = isinstance(error, InputError | OSError)
    return CaseError(case, [str(error) if foreseen else f"failed with {type(error).__name__}: {error}"])


@dataclass(frozen=True)
class Scan:
    """Checked channels on one grid, in the storage order that most of their files have."""

    name: str
    channels: Sequence[np.ndarray]  # each [z, y, x]; all zero if it is absent
    template: Volume  # the channel whose geometry the others share
    skull_stripped: bool | None  # None unless it is brain MRI
    absent: tuple[int, ...]
    flags: tuple[str, ...]
    repairs: tuple[str, ...]
    looks: Looks | None
    thumbnail: np.ndarray

    @property
    def grid(self) -> Grid:
        return self.template.grid


def read_scan(case: Case, expected: Expectations) -> Scan:
    """Raises CaseError, with all problems of the first stage that has any: files, grids, content."""
    return check_scan(case.name, read_channels(case, expected), expected)


def check_scan(name: str, given: Given, expected: Expectations) -> Scan:
    sources, volumes = zip(*(given[index] for index in sorted(given)), strict=True)
    names = [expected.channels[index] for index in sorted(given)]
    template = max(volumes, key=lambda volume: sum(_same_storage(volume, other) for other in volumes))
    _raise_any(
        name,
        [
            f"{source}: {problem}"
            for source, channel, volume in zip(sources, names, volumes, strict=True)
            if (problem := _problem_of(volume, channel, template, expected))
        ],
    )
    on_grid = [volume.grid.reorder(volume.voxels, template.grid) for volume in volumes]
    inspection = Inspection(on_grid, names, template.grid, expected)
    refused, flagged, repaired = (
        [finding for finding in inspection.findings if finding.verdict is verdict] for verdict in Verdict
    )
    if refused and not expected.trust:
        raise DoubtfulScan(name, [f"{sources[finding.channel]}: {finding.cause}" for finding in refused])
    absent = tuple(index for index in range(len(expected.channels)) if index not in given)
    channels = list(inspection.channels)
    for index in absent:
        channels.insert(index, np.zeros(template.voxels.shape, np.uint8))
    flags = [f"{ON_TRUST}{finding.cause}" for finding in refused]
    flags += [f"{expected.channels[index]} is missing" for index in absent]
    return Scan(
        name,
        channels,
        template,
        inspection.skull_stripped,
        absent,
        (*flags, *(finding.cause for finding in flagged)),
        tuple(finding.cause for finding in repaired),
        inspection.looks,
        inspection.miniature.thumbnail(),
    )


def read_only_candidate[Candidate: (Path, Source)](
    candidates: Sequence[Candidate], role: str, read: Callable[[Candidate], Volume]
) -> Volume:
    """Reads the file for one role. Equal copies of one name, as `x.nii` beside `x.nii.gz`, count once."""
    paths = [each.path if isinstance(each, Source) else each for each in candidates]
    first = read(candidates[0])
    copies = (
        other.grid == first.grid and np.array_equal(other.voxels, first.voxels)
        for other in map(read, candidates[1:])
    )
    if len({stem(path).casefold() for path in paths}) > 1 or not all(copies):
        raise InputError(f"{' and '.join(map(str, paths))}: {len(paths)} candidates for {role}. {TABLE_HINT}")
    return first


def missing_channels(present: Sequence[str], expected: Expectations) -> list[str]:
    """The names of the channels that are needed and are not among the keys `present`."""
    keys = channel_keys(expected.channels)
    missing = [channel for channel, key in zip(expected.channels, keys, strict=True) if key not in present]
    return [] if expected.channels_may_be_missing and len(missing) < len(keys) else missing


def read_channels(case: Case, expected: Expectations) -> Given:
    read_file = cache(read_volumes)

    def read(source: Source) -> Volume:
        found = [read_series(source.series)] if source.series else read_file(source.path)
        if source.volume is None and len(found) != 1:
            raise InputError(f"{source.path}: holds {len(found)} volumes instead of 1")
        if (source.volume or 0) >= len(found):
            raise InputError(f"{source.path}: holds only {len(found)} of the channels")
        return found[source.volume or 0]

    given, problems = {}, list(case.problems)
    for index, key in enumerate(channel_keys(expected.channels)):
        try:
            if sources := case.channels.get(key):
                volume = read_only_candidate(sources, expected.channels[index], read)
                given[index] = (str(sources[0].path), volume)
        except InputError as error:
            problems.append(str(error))
    missing = missing_channels(list(case.channels), expected)
    if missing and (case.channels or not case.problems):
        problems.append(f"{case.folder}: the file for {', '.join(missing)} is missing. {TABLE_HINT}")
    _raise_any(case.name, problems)
    return given


def _same_storage(first: Volume, second: Volume) -> bool:
    return first.grid.orientation == second.grid.orientation and first.grid.matches(second.grid)


def _problem_of(volume: Volume, channel: str, template: Volume, expected: Expectations) -> str | None:
    if (value := volume.voxels.min()) == volume.voxels.max():
        return f"{channel} is empty (all voxels are {value:g})"
    if min(volume.grid.size) == 1:
        return f"it is a single slice, not a 3-D volume ({volume.grid})"
    if volume.header and (sides := nifti.voxel_size_by_sform(volume.header)) is not None:
        stated = ("x".join(f"{side:.3g}" for side in each) for each in (volume.header["pixdim"][1:4], sides))
        return "its header gives two voxel sizes, {} in pixdim and {} in the sform; correct the wrong one".format(
            *stated
        )
    if not volume.grid.matches(template.grid):
        fix = "; register them, or let `predict --raw` do it" if expected.brain else ""
        return f"lies on another grid ({volume.grid}) than the other channels ({template.grid}){fix}"
    return None


def _raise_any(name: str, problems: Sequence[str]) -> None:
    if problems:
        raise CaseError(name, problems)
