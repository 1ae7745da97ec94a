"""Finds the files of each case in a folder tree, from their names alone."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json
from nnunet_gmln.scans import names

_STACK = "<stack>"
_DERIVED = re.compile(r"(brain|skull|tissue|mask|pred\w*|auto)$", re.IGNORECASE)  # as in ID_brain_seg


@dataclass(frozen=True)
class Source:
    """A file, or one volume of a 4-D file."""

    path: Path
    volume: int | None = None


@dataclass(frozen=True)
class Case:
    """The candidates for each channel and for the label. Nothing has been read or checked yet."""

    name: str
    folder: Path
    channels: Mapping[str, Sequence[Source]]  # by `names.standard_name`
    labels: Sequence[Path] = ()
    problems: Sequence[str] = ()
    stated_patient: str | None = None  # by a table or by the folders

    @property
    def patient(self) -> str:
        """A name shared by all cases of one person."""
        return self.stated_patient or names.patient_of(self.name)

    @property
    def files(self) -> set[Path]:
        return {source.path for sources in self.channels.values() for source in sources} | set(self.labels)


@dataclass
class _Group:
    spellings: list[str] = field(default_factory=list)
    files: list[tuple[str | int, Path]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return Counter(self.spellings).most_common(1)[0][0]

    @property
    def roles(self) -> set[str | int]:
        return {role for role, _ in self.files}


def find_cases(
    root: Path, channels: Sequence[str] = names.MODALITIES, *, numbered: bool = True, decathlon: bool = False
) -> list[Case]:
    """All cases under `root`, sorted by name, incomplete ones included: `read_scan` says what they lack.

    With `numbered`, nnU-Net's `ID_0000` names count as `channels` in order. With `decathlon`, any file that
    names no modality is taken for a 4-D file in the Decathlon's order.
    """
    groups: dict[str, _Group] = defaultdict(_Group)
    strays = []
    for folder, paths in walk(root):
        recognised = _recognise(folder, paths, channels, decathlon)
        for name, role, path in recognised:
            groups[names.case_key(name)].spellings.append(name)
            groups[names.case_key(name)].files.append((role, path))
        if not recognised and _looks_like_a_case(folder, paths, channels):
            strays.append(folder)
    cases = [_case(group, channels, numbered) for group in groups.values()]
    cases += [Case(folder.name, folder, {}) for folder in strays if names.case_key(folder.name) not in groups]
    if not cases:
        raise InputError(
            f"{root} holds no usable scan. Expected unpacked NIfTI files named ID_<channel>.nii.gz, "
            f"for the channels {', '.join(channels)}."
        )
    return sorted(cases, key=lambda case: case.name)


def find_labels(root: Path) -> list[tuple[str, Path]]:
    """The files under `root` that are named or placed as labels, each with its case."""
    return [
        (name, path)
        for folder, paths in walk(root)
        for name, role, path in _recognise(folder, paths, names.MODALITIES, decathlon=False)
        if role == names.LABEL
    ]


def unused_files(root: Path, cases: Sequence[Case]) -> list[Path]:
    """The image files under `root` that belong to none of the cases."""
    used = {path for case in cases for path in case.files}
    return [path for _, paths in walk(root) for path in paths if path not in used]


def case_from_files(files: Mapping[str, Path], name: str | None = None) -> Case:
    """A case from files given by channel, such as {"t1c": path, ...}. Its name defaults to theirs."""
    channels = defaultdict(list)
    for channel, path in files.items():
        channels[names.standard_name(channel)].append(Source(Path(path)))
    first = Path(os.path.abspath(next(iter(files.values()))))
    prefix = re.sub(r"_\d{4}$", "", names.split_role(names.stem(first), list(files))[0])
    return Case(name or prefix or first.parent.name, first.parent, dict(channels))


def walk(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each visible folder with its image files. Links are followed, each target once."""
    root = Path(os.path.abspath(root))
    if not root.exists():
        raise InputError(f"{root} does not exist.")
    if root.is_file():
        yield root.parent, [root] if names.is_volume(root.name) else []
        return
    seen = set()
    for folder, subfolders, files in os.walk(root, followlinks=True, onerror=_refuse_folder):
        if (target := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(target)
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        yield Path(folder), [Path(folder, f) for f in sorted(files) if _is_visible(f) and names.is_volume(f)]


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be listed ({error.strerror}).")


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "lost+found")


def _looks_like_a_case(folder: Path, paths: Sequence[Path], channels: Sequence[str]) -> bool:
    if any(child.is_dir() for child in folder.iterdir()):
        return False
    named_as_one = names.brats_case(folder.name) and re.search(r"\d$", folder.name)
    return bool(named_as_one) or len(paths) in (len(channels), len(channels) + 1)


def _recognise(
    folder: Path, paths: Sequence[Path], channels: Sequence[str], decathlon: bool
) -> list[tuple[str, str | int, Path]]:
    """The case and the role of each file in one folder that has any."""
    found = [(*parsed, path) for path in paths if (parsed := _parse(path, channels, decathlon))]
    if len(channels) == 1:
        named = {path for _, _, path in found}
        rest = [path for path in paths if path not in named and not names.stem(path).lower().endswith("mask")]
        found += [(names.stem(path), 0, path) for path in rest]
    imaged = {names.case_key(name): name for name, role, _ in found if name and role != names.LABEL}
    if len(imaged) > 1 or not any(role != names.LABEL for _, role, _ in found):
        return [(name or folder.name, role, path) for name, role, path in found]

    # The folder is one case's own, so a label that does not name another case is this one's.
    owner = next(iter(imaged.values()), folder.name)
    found = [(name or owner, role, path) for name, role, path in found]
    own = [file for file in found if names.case_key(file[0]) == names.case_key(owner)]
    others = [file for file in found if file not in own and _names_another_case(file[0], owner)]
    if all(role != names.LABEL for _, role, _ in own):
        own += [
            (owner, *file[1:]) for file in found if file not in own + others and not _DERIVED.search(file[0])
        ]
    return own + others


def _names_another_case(name: str, owner: str) -> bool:
    name, owner = names.case_key(name), names.case_key(owner)
    if name.startswith(f"{owner}_"):
        return False
    return bool(names.brats_case(name)) or re.sub(r"\d+", "", name) == re.sub(r"\d+", "", owner)


def _parse(path: Path, channels: Sequence[str], decathlon: bool) -> tuple[str, str | int] | None:
    # Some copies unpack `ID-t1c.nii.gz` into a folder `ID-t1c.nii`, around a file with the scanner's name.
    stem = names.stem(path.parent if names.is_volume(path.parent.name) else path)
    name, role = names.split_role(stem, channels)
    if role:
        return name, role
    if path.parent.name.lower() in ("labelstr", "labelsts", "labels"):
        return stem, names.LABEL
    if match := re.fullmatch(r"(.+)_(0\d{3})", stem):
        return match[1], int(match[2])
    in_decathlon_layout = path.parent.name.lower() in ("imagestr", "imagests") and len(channels) > 1
    if (names.brats_case(stem) or {}).get("decathlon") or (
        in_decathlon_layout and (decathlon or _declared_order(path))
    ):
        return stem, _STACK
    return None


def _declared_order(path: Path) -> list[str]:
    """The channels according to the dataset.json of the nnU-Net or Decathlon dataset that holds `path`."""
    description = path.parent.parent / "dataset.json"
    if not path.parent.name.lower().startswith("images") or not description.is_file():
        return []
    content = read_json(description, dict)
    return [names.standard_name(name) for name in channel_names(content)]


def channel_names(dataset_json: Mapping) -> tuple[str, ...]:
    declared = dataset_json.get("channel_names") or dataset_json.get("modality") or {}
    return tuple(declared[index] for index in sorted(declared, key=int))


def channel_keys(channels: Sequence[str]) -> list[str]:
    """The keys of `Case.channels`. nnU-Net allows a name twice; such channels can only be numbered."""
    keys = [names.standard_name(channel) for channel in channels]
    return [key if keys.count(key) == 1 else f"{key} {index}" for index, key in enumerate(keys)]


def _case(group: _Group, channels: Sequence[str], numbered: bool) -> Case:
    wanted = channel_keys(channels)
    found, labels, problems = defaultdict(list), [], []
    for role, path in group.files:
        if role == names.LABEL:
            labels.append(path)
        elif role == _STACK:
            if group.roles <= {_STACK, names.LABEL}:
                for volume, channel in enumerate(_declared_order(path) or names.DECATHLON_ORDER):
                    found[channel].append(Source(path, volume))
        elif isinstance(role, str):
            found[role].append(Source(path))
        elif not numbered:
            problems.append(f"{path}: a number does not tell the modality; use the original download")
        elif role >= len(wanted):
            problems.append(f"{path}: the channels are numbered from 0000 to {len(wanted) - 1:04}")
        else:
            declared = _declared_order(path)
            found[(declared if sorted(declared) == sorted(wanted) else wanted)[role]].append(Source(path))
    return Case(group.name, group.files[0][1].parent, dict(found), labels, problems)
