"""What each file of a tree is, and whose, as far as its own path tells."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json
from nnunet_gmln.scans import names
from nnunet_gmln.scans.case import Source, channel_names
from nnunet_gmln.scans.dicom import Series, find_series, is_dicom
from nnunet_gmln.scans.names import LABEL, Parsed
from nnunet_gmln.scans.tree import Tree
from nnunet_gmln.scans.vocabulary import Kind, kind_of, words_of

STACK = "<stack>"  # a 4-D file with all channels
Scope = tuple[str, ...]

_NNUNET_FOLDER = re.compile(r"(images|labels)(Tr|Ts)", re.IGNORECASE)
_AMBIGUOUS = (Kind.MODALITY, Kind.CONTRAST, Kind.NEGATION)


@dataclass(frozen=True)
class Finding:
    source: Source
    role: str | int | None  # a channel's name or number, LABEL, STACK, or None for what only marks a case
    scope: Scope  # the folders that can tell cases apart, from the root's own name on
    head: str = ""
    tail: str = ""
    words: frozenset[str] = frozenset()
    problem: str | None = None


def declared_channels(path: Path) -> list[str]:
    """The channels according to the dataset.json of the nnU-Net or Decathlon dataset that holds `path`."""
    folders = (
        [path.parent, path.parent.parent] if path.parent.name.lower().startswith("images") else [path.parent]
    )
    for description in (folder / "dataset.json" for folder in folders):
        if description.is_file():
            try:
                return [names.standard_name(name) for name in channel_names(read_json(description, dict))]
            except (TypeError, AttributeError, ValueError) as error:
                raise InputError(f"{description} does not list its channels by number: {error}") from None
    return []


class Reader:
    """With `decathlon`, a file in `imagesTr` that names no modality is a 4-D file in the Decathlon's order."""

    def __init__(self, tree: Tree, channels: Sequence[str], decathlon: bool) -> None:
        self._tree, self._channels, self._decathlon = tree, channels, decathlon
        self._parse = cache(lambda name: names.parse(name, channels))
        self._scope = cache(self._read_folder)
        self._parsed = {path: parsed for _, paths in tree.images() for path, parsed in self._parse_all(paths)}
        self._roles_under: dict[Path, set[str]] = defaultdict(set)
        for path, parsed in self._parsed.items():
            if parsed.role and parsed.role != LABEL:
                for folder in path.parents:
                    self._roles_under[folder].add(parsed.role)

    def findings(self) -> list[Finding]:
        found = list(self._series())
        for folder, paths in self._tree.images():
            found += [finding for path in paths if (finding := self._read(path, folder))]
        found += self._unread_cases(found)
        for path, cause in self._tree.unreachable.items():
            scope = (*self._scope(path.parent)[0], path.name)
            found.append(Finding(Source(path), None, scope, problem=f"{path}: {cause}"))
        return found

    def _parse_all(self, paths: Sequence[Path]) -> Iterator[tuple[Path, Parsed]]:
        """The names in one folder. A word such as "post" that goes with most channels marks a visit."""
        stems = {path: names.given_stem(path) for path in paths}
        anchors = defaultdict(set)
        for parsed in map(self._parse, stems.values()):
            for word in parsed.words:
                if kind_of(word) in _AMBIGUOUS and parsed.anchor in names.MODALITIES:
                    anchors[word].add(parsed.anchor)
        literal = {word for word, found in anchors.items() if len(found) > 2}
        for path, stem in stems.items():
            yield path, names.parse(stem, self._channels, literal) if literal else self._parse(stem)

    def _read(self, path: Path, folder: Path) -> Finding | None:
        parsed, stem = self._parsed[path], names.stem(path)
        if parsed.anchor and (names.is_volume(folder.name) or stem.startswith(folder.name)):
            wrapped = folder != self._tree.root and self._parse(names.stem(folder)).role == parsed.role
            folder = folder.parent if wrapped else folder
        scope, words, folder_role = self._scope(folder)
        finding = Finding(Source(path), parsed.role, scope, parsed.head, parsed.tail, parsed.words | words)
        as_named = replace(finding, head=stem, tail="", words=words)
        nnunet = _NNUNET_FOLDER.fullmatch(folder.name)
        if parsed.role and not parsed.tail:
            return finding
        if folder.name.lower() in ("labels", "labelstr", "labelsts") and (nnunet or not parsed.anchor):
            return replace(as_named, role=LABEL)
        numbered = re.fullmatch(r"(.+)_(0\d{3})", stem)
        if numbered and folder_role is None and (nnunet or self._parse(numbered[1]).head):
            return replace(as_named, role=int(numbered[2]), head=numbered[1])
        if len(self._channels) > 1 and (
            (names.brats_case(stem) or {}).get("decathlon")
            or (nnunet and (self._decathlon or declared_channels(path)))
        ):
            return replace(as_named, role=STACK)
        if parsed.role:
            return finding
        if folder_role == LABEL and parsed.anchor and names.role_of(None, {Kind.LABEL, *parsed.kinds}):
            return replace(finding, role=LABEL)
        if parsed.anchor or (Kind.DERIVED in parsed.kinds and len(self._channels) > 1):
            return None
        rest = stem * any(not word.kind for word in words_of(stem))
        if folder_role:
            head, tail = (rest, "") if folder_role == LABEL else ("", rest)
            return replace(finding, role=folder_role, head=head, tail=tail)
        among_named_scans = names.modality_of(self._channels[0]) and self._roles_under[folder]
        if len(self._channels) == 1 and not among_named_scans:
            return replace(as_named, role=0)
        outline = self._parse(f"{stem}_mask")  # as in ID_tumor
        if outline.role == LABEL and not outline.tail:
            return replace(finding, role=LABEL, head=outline.head, words=outline.words | words)
        return None

    def _read_folder(self, folder: Path) -> tuple[Scope, frozenset[str], str | None]:
        """The folders that name something, the known words of the others, and the role that those give."""
        root = self._tree.root
        if folder == root:
            return (root.name,), frozenset(), None
        scope, words, role = self._scope(folder.parent)
        role = None if role == LABEL else role
        parsed, scans = self._parse(folder.name), self._roles_under[folder]
        if nnunet := _NNUNET_FOLDER.fullmatch(folder.name):
            return (*scope, nnunet[2].title()), words, None
        if folder.name == "derivatives":
            return scope, words | {"processed"}, None
        known = {word.text for word in words_of(folder.name) if word.kind}
        is_pipeline = folder.parent.name == "derivatives" and not folder.name.startswith("sub-")
        if is_pipeline or (parsed.role == LABEL and not scans and not names.has_digit(parsed.head[-1:])):
            return scope, words | known, parsed.role if parsed.role == LABEL and not parsed.head else None
        if parsed.role and scans <= {parsed.role}:
            named = names.joined(parsed.head, parsed.tail)
            return (*scope, named) if named else scope, words | parsed.words, parsed.role
        if all(word.kind and word.kind not in _AMBIGUOUS for word in words_of(folder.name)):
            return scope, words | known, role
        return (*scope, folder.name), words, role

    def _series(self) -> Iterator[Finding]:
        found = [find_series(filter(is_dicom, files)) for files in self._tree.folders.values()]
        alone = {neighbours[0] for neighbours in found if len(neighbours) == 1}
        studies = defaultdict(list)
        for series in chain.from_iterable(found):
            studies[series.person, series.study].append(series)
        for folder, members in chain.from_iterable(map(_exports, studies.values())):
            for series in members:
                role = self._series_role(series, series in alone)
                yield Finding(Source(series.files[0], series=series), role, self._scope(folder)[0])

    def _series_role(self, series: Series, alone: bool) -> str | None:
        """By the name of a folder that is the series' own, or else by its description."""
        parsed = self._parse(series.description)
        kinds = parsed.kinds | {word.kind for word in words_of(parsed.head)}  # A description names no case.
        described = parsed.role and names.role_of(parsed.anchor, kinds)
        role = (self._scope(series.files[0].parent)[2] if alone else None) or described
        if role == "T1" and (
            described == "T1ce" or (series.has_contrast_agent and Kind.NEGATION not in kinds)
        ):
            return None
        return None if role == LABEL else role

    def _unread_cases(self, found: Sequence[Finding]) -> Iterator[Finding]:
        """Folders that look like a case although nothing in them was understood."""
        parents = {folder.parent for folder in self._tree.folders}
        understood = {finding.source.path.parent for finding in found}
        scopes = {finding.scope for finding in found if len(finding.scope) > 1}
        for folder, paths in self._tree.images():
            scope = self._scope(folder)[0]
            if folder in parents or folder in understood or scope in scopes or scope[:-1] in scopes:
                continue
            named_as_one = names.brats_case(folder.name) and folder.name[-1].isdigit()
            if named_as_one or len(paths) in (len(self._channels), len(self._channels) + 1):
                yield Finding(Source(paths[0] if paths else folder / "_"), None, scope)


def _exports(study: Sequence[Series]) -> Iterator[tuple[Path, Sequence[Series]]]:
    """The folder that holds a study; or several, where series recur because it was copied or anonymised alike."""
    common = Path(os.path.commonpath([series.files[0].parent for series in study]))
    branches = defaultdict(list)
    for series in study:
        branches[series.files[0].parent.relative_to(common).parts[:1]].append(series)
    contents = [{(series.number, series.description) for series in branch} for branch in branches.values()]
    if max(map(len, contents)) == 1 or sum(map(len, contents)) == len(set().union(*contents)):
        yield common, study
    else:
        yield from chain.from_iterable(map(_exports, branches.values()))
