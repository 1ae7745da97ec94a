"""Finds cases: in a folder tree by their names, in a table, or from files given one by one."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans import names
from nnunet_gmln.scans.case import TABLE_HINT, Case, Source, channel_keys, channel_names
from nnunet_gmln.scans.dicom import find_series, is_dicom
from nnunet_gmln.scans.discovery.choice import choose
from nnunet_gmln.scans.discovery.grouping import Group, group_findings
from nnunet_gmln.scans.discovery.naming import name_groups
from nnunet_gmln.scans.discovery.roles import STACK, Reader, declared_channels
from nnunet_gmln.scans.table import BRAIN_MASK, column_of, given_case, is_table, read_table
from nnunet_gmln.scans.tree import list_tree, walk

__all__ = [
    "TABLE_HINT",
    "Case",
    "Source",
    "case_from_files",
    "channel_keys",
    "channel_names",
    "find_cases",
    "find_labels",
    "is_table",
    "list_cases",
    "unused_files",
    "walk",
    "why_unused",
]


def list_cases(
    root: Path, channels: Sequence[str] = names.MODALITIES, *, numbered: bool = True, decathlon: bool = False
) -> list[Case]:
    """All cases of a folder tree or a table, by name, incomplete ones too: `read_scan` says what they lack.

    With `numbered`, nnU-Net's `ID_0000` names count as `channels` in order. With `decathlon`, any file in
    `imagesTr` that names no modality is taken for a 4-D file in the Decathlon's order.
    """
    if is_table(root):
        cases = read_table(root, channels)
    else:
        groups = group_findings(Reader(list_tree(root), channels, decathlon).findings())
        cases = [
            _case(group, name, patient, channels, numbered)
            for group, (name, patient) in zip(groups, name_groups(groups), strict=True)
        ]
    return sorted(cases, key=lambda case: case.name)


def find_cases(
    root: Path, channels: Sequence[str] = names.MODALITIES, *, numbered: bool = True, decathlon: bool = False
) -> list[Case]:
    """As `list_cases`, but finding none is an error."""
    if cases := list_cases(root, channels, numbered=numbered, decathlon=decathlon):
        return cases
    if archives := list_tree(root).archives:
        packed = names.listed([path.name for path in archives], 3)
        raise InputError(f"{root} holds no usable scan, only archives that are not unpacked: {packed}.")
    raise InputError(
        f"{root} holds no usable scan. Expected files named like ID_<channel>.nii.gz, "
        f"for the channels {', '.join(channels)}. {TABLE_HINT}"
    )


def find_labels(root: Path) -> list[tuple[str, Path]]:
    """The files of a folder tree or a table that are labels, each with its case."""
    return [(case.name, path) for case in list_cases(root) for path in case.labels]


def unused_files(root: Path, cases: Sequence[Case]) -> list[Path]:
    """What under `root` may hold a scan but belongs to none of the cases. A series has its first file."""
    return list(why_unused(root, cases))


def why_unused(root: Path, cases: Sequence[Case]) -> dict[Path, str]:
    """`unused_files`, each with what it is, unless it is a plain image file."""
    tree, used = list_tree(root), {path for case in cases for path in case.files}
    unused = {path: "" for _, paths in tree.images() for path in paths if path not in used}
    for files in tree.folders.values():
        slices = {path for path in files if path not in used and is_dicom(path)}
        for series in find_series(slices):
            unused[series.files[0]] = str(series)
            slices -= set(series.files)
        unused |= dict.fromkeys(slices, "a DICOM file without a readable image")
    unused |= dict.fromkeys(tree.archives, "an archive that is not unpacked")
    unused |= {link: f"the same folder as {first}" for link, first in tree.repeated.items()}
    return dict(sorted(unused.items()))


def case_from_files(files: Mapping[str, Path], name: str | None = None) -> Case:
    """A case from files or DICOM folders by channel, such as {"t1c": path, "brain_mask": path}.

    Its name defaults to theirs.
    """
    cells = [(column_of(role) or names.standard_name(role), Path(path)) for role, path in files.items()]
    scans = [Path(os.path.abspath(path)) for column, path in cells if column not in (BRAIN_MASK, names.LABEL)]
    if not scans:
        raise InputError("No scan was given. Name a file for each channel.")
    return given_case(names.safe_name(name or _name_of(scans, list(files))), cells)


def _name_of(scans: Sequence[Path], channels: Sequence[str]) -> str:
    first = scans[0]
    if first.is_dir() or is_dicom(first):
        return Path(os.path.commonpath([path if path.is_dir() else path.parent for path in scans])).name
    return names.parse(re.sub(r"_\d{4}$", "", names.stem(first)), channels).head or first.parent.name


def _case(group: Group, name: str, patient: str | None, channels: Sequence[str], numbered: bool) -> Case:
    found, labels = defaultdict(list), []
    problems = [finding.problem for finding in group.findings if finding.problem]
    for finding in choose(group.findings):
        role, path = finding.role, finding.source.path
        try:
            if role == names.LABEL:
                labels.append(path)
            elif role == STACK:
                if group.roles <= {STACK, names.LABEL}:
                    for volume, channel in enumerate(declared_channels(path) or names.DECATHLON_ORDER):
                        found[channel].append(Source(path, volume))
            elif isinstance(role, str):
                found[role].append(finding.source)
            elif not numbered:
                raise InputError("a number does not tell the modality; use the original download, or a table")
            elif role is not None:
                found[_numbered_channel(role, declared_channels(path), channels)].append(finding.source)
        except InputError as error:
            problems.append(f"{path}: {error}")
    return Case(name, group.findings[0].source.path.parent, dict(found), labels, problems, patient)


def _numbered_channel(number: int, declared: Sequence[str], channels: Sequence[str]) -> str:
    """A dataset.json beside the files gives their order. If it has other names, it must not contradict."""
    wanted, declared = channel_keys(channels), channel_keys(declared)
    order = declared if set(wanted) <= set(declared) else wanted
    if number >= len(order):
        raise InputError(f"the channels are numbered from 0000 to {len(order) - 1:04}")
    if any(
        theirs != ours and (theirs in wanted or ours in declared or {theirs, ours} <= set(names.MODALITIES))
        for theirs, ours in zip(declared, order, strict=False)
    ):
        raise InputError(
            f"its dataset.json numbers the channels {', '.join(declared)}, which cannot be matched to "
            f"{', '.join(wanted)}; correct the names there, or give a table"
        )
    return order[number]
