"""Turns a BraTS download into an nnU-Net dataset."""

import glob
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from nnunet_gmln import workspace
from nnunet_gmln.brats.contrast import check_enhancing_is_brightest
from nnunet_gmln.brats.conversion import Converted, Converter
from nnunet_gmln.brats.copies import groups_of_copies, with_copies_joined
from nnunet_gmln.brats.editions import Edition, candidate_editions, edition_with_labels, get_edition
from nnunet_gmln.brats.labels import with_relabel
from nnunet_gmln.brats.record import describe_dataset
from nnunet_gmln.brats.splits import SPLITS_FILE, Splits, split_by_patient, split_like_nnunet
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import STAGING_PREFIX, atomic, write_json
from nnunet_gmln.scans.appearance import Appearance
from nnunet_gmln.scans.cases import TABLE_HINT, Case, find_cases, unused_files
from nnunet_gmln.scans.checking import advice_on, as_case_error
from nnunet_gmln.scans.expectations import Expectations
from nnunet_gmln.scans.names import MODALITIES, case_key, listed, modality_of
from nnunet_gmln.scans.parallel import Progress, map_cases
from nnunet_gmln.scans.patients import tells_patient


@dataclass(frozen=True)
class Imported:
    folder: Path
    edition: Edition
    channels: Sequence[str]
    cases: Sequence[Converted]
    patients: Mapping[str, str]  # by training case
    untold_patients: Sequence[str]  # training cases that count as a patient each for want of a clue
    copies: Sequence[Sequence[str]]  # the names of each scan that has several
    splits: Splits
    skipped: Sequence[InputError]
    unused_files: Sequence[Path]


def import_dataset(
    source: Path,
    dataset_id: int,
    *,
    name: str = "BraTS",
    edition: str | None = None,
    channels: Sequence[str] = (),
    relabel: Mapping[int, int] | None = None,
    nnunet_split: bool = False,
    skip_bad: bool = False,
    trust_voxel_order: bool = False,
    trust_labels: bool = False,
    trust_scans: bool = False,
    allow_skull: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Imported:
    """Writes `$nnUNet_raw/Dataset<id>_<name>`, completely or not at all. docs/import.md has the options."""
    folder = _destination(Path(source), dataset_id, name)
    given = get_edition(edition) if edition else None
    chosen = _standard_channels(channels)
    cases = find_cases(source, numbered=False, decathlon=given is get_edition("msd"))
    if not any(case.channels for case in cases):
        cause = next((problem for case in cases for problem in case.problems), "no file names a modality")
        raise InputError(f"{source} holds no usable scan: {cause}. {TABLE_HINT}")
    candidates = [given] if given else candidate_editions(case.name for case in cases if case.channels)
    # Editions that share their names store labels unchanged, and the latest has all values of the others.
    widest = candidates[-1]
    table = with_relabel({value: value for value in widest.values}, relabel or {})
    expected = Expectations(
        chosen or widest.channels,
        skull_stripped=None if allow_skull else widest.skull_stripped,
        trust=trust_scans,
    )
    _check_channels_occur(expected.channels, cases)

    with _claim(folder, dataset_id), atomic(folder) as draft:
        converter = Converter(draft, widest, expected, table, trust_voxel_order)

        def convert(case: Case) -> Converted:
            try:
                return converter(case)
            except OSError:  # in writing, which the next case would meet too
                raise
            except Exception as error:
                for path in draft.glob(f"*/{glob.escape(case.name)}_000?.nii.gz"):
                    path.unlink()
                raise as_case_error(case.name, error) from None

        converted, errors = map_cases(convert, cases, workers, progress)
        training = [case for case in converted if case.labelled]
        if errors and not (skip_bad and training):
            fix = " Fix them, or leave them out with --skip-bad." if training else ""
            causes = "\n".join(map(str, errors)) + advice_on(errors)
            raise InputError(
                f"{len(errors)} of {len(cases)} cases are unusable.\n{causes}\nNothing was imported.{fix}"
            )
        if not training:
            raise InputError(
                f"No case in {source} has a label (ID_seg.nii.gz), so there is nothing to train on. "
                f"{TABLE_HINT}"
            )
        found = given or edition_with_labels(
            candidates, {value for case in training for value in case.label_ml}
        )
        if not trust_labels:
            check_enhancing_is_brightest({case.name: case.brightness for case in training}, found)
        labelled = {case.name for case in training}
        patients = {case.name: case_key(case.patient) for case in cases if case.name in labelled}
        copies = groups_of_copies({case.name: case.thumbnail for case in converted})
        patients = with_copies_joined(patients, copies)
        splits = _describe(draft, found, expected.channels, training, patients, nnunet_split)

    untold = [name for name in _untold_patients(cases) if name in labelled]
    unused = unused_files(source, cases)
    return Imported(
        folder, found, expected.channels, converted, patients, untold, copies, splits, errors, unused
    )


def _standard_channels(channels: Sequence[str]) -> tuple[str, ...]:
    if unknown := [channel for channel in channels if not modality_of(channel)]:
        raise InputError(f"--channels takes any of {', '.join(MODALITIES)}, not {listed(unknown)}.")
    return tuple(modality for modality in MODALITIES if modality in map(modality_of, channels))


def _check_channels_occur(channels: Sequence[str], cases: Sequence[Case]) -> None:
    """Fewer channels must be asked for, as one that no case has may merely be named in an unknown way."""
    found = [modality for modality in MODALITIES if any(modality in case.channels for case in cases)]
    if absent := [channel for channel in channels if channel not in found]:
        raise InputError(
            f"In every case, such as {cases[0].name}: the file for {', '.join(absent)} is missing. To import "
            f"what there is, give --channels {','.join(found)}. Otherwise, {TABLE_HINT}"
        )


def _untold_patients(cases: Sequence[Case]) -> list[str]:
    told = {case_key(case.patient) for case in cases if case.stated_patient or tells_patient(case.name)}
    return [case.name for case in cases if case_key(case.patient) not in told]


def _destination(source: Path, dataset_id: int, name: str) -> Path:
    if not 1 <= dataset_id <= 999:
        raise InputError(f"nnU-Net's dataset ids run from 1 to 999, not {dataset_id}.")
    if not re.fullmatch(r"[A-Za-z0-9]+([-_][A-Za-z0-9]+)*", name):
        raise InputError(f"The dataset's name may hold letters, digits and single - or _, unlike {name!r}.")
    raw = workspace.root("nnUNet_raw")
    if raw.resolve().is_relative_to(source.resolve()):
        raise InputError(
            f"nnUNet_raw ({raw}) lies inside the source. Name the folder of the download itself."
        )
    return raw / f"Dataset{dataset_id:03}_{name}"


@contextmanager
def _claim(folder: Path, dataset_id: int) -> Iterator[None]:
    """Holds an unused dataset id, and clears what a killed import of it left behind."""
    from nnunetv2.utilities.dataset_name_id_conversion import find_candidate_datasets

    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.parent / f".import-{dataset_id:03}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another import is writing dataset {dataset_id}.") from error
    try:
        if len(taken := find_candidate_datasets(dataset_id)):
            raise InputError(
                f"{taken[0]} already exists in nnUNet_raw, nnUNet_preprocessed or nnUNet_results. "
                "Choose another --dataset-id."
            )
        for leftover in list(folder.parent.glob(f"{STAGING_PREFIX}*/Dataset{dataset_id:03}_*")):
            shutil.rmtree(leftover.parent)
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _describe(
    dataset: Path,
    edition: Edition,
    channels: Sequence[str],
    training: Sequence[Converted],
    patients: Mapping[str, str],
    nnunet_split: bool,
) -> Splits:
    states = {case.skull_stripped for case in training}
    stripped = states.pop() if len(states) == 1 else None
    view = "brain" if stripped is not False else "core"
    looks = [case.looks for case in training if case.looks and case.looks.view == view]
    write_json(
        dataset / "dataset.json",
        describe_dataset(
            edition,
            len(training),
            skull_stripped=stripped,
            patients=patients,
            channels=channels,
            appearance=Appearance.learned(looks) if looks else None,
        ),
    )
    splits = split_like_nnunet(list(patients)) if nnunet_split else split_by_patient(patients)
    if splits:  # nnU-Net's planner copies the file to nnUNet_preprocessed, where every trainer reads it.
        write_json(dataset / SPLITS_FILE, splits)
    return splits
