"""Decides on one set of labels for an evaluation, and reads both sides in it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from nnunet_gmln.brats import labels
from nnunet_gmln.brats.editions import (
    ASK_FOR_EDITION,
    Edition,
    candidate_editions,
    edition_with_labels,
    editions_named_by,
    get_edition,
)
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.conventions import Convention
from nnunet_gmln.evaluation.pairing import Pair
from nnunet_gmln.files import read_json
from nnunet_gmln.scans.checking import read_only_candidate
from nnunet_gmln.scans.volumes import Volume, read_volume

IGNORED = 2**16 - 1  # nnU-Net's ignore label, whatever its stored value
_FIXES = {
    "reference": "check --edition, or give --relabel",
    "prediction": "name the predictions' convention with --prediction-edition",
}


@dataclass
class Side:
    """Reads references or predictions, translated to the values that are scored."""

    role: str
    convention: Convention
    edition: Edition | None  # whose values are scored
    relabel: Mapping[int, int]
    follows_notes: bool  # whether a mask that names its own edition is read in that one
    table: Mapping[int, int] = field(init=False)

    def __post_init__(self) -> None:
        if self.edition and not self.convention.tissues:
            raise InputError(
                f"{self.convention.source} does not name BraTS tissues for the {self.role}s; {_FIXES[self.role]}."
            )
        table = self.convention.table_to(self.edition)
        if self.convention.ignore is not None:
            table[self.convention.ignore] = IGNORED
        self.table = labels.with_relabel(table, self.relabel)

    def __str__(self) -> str:
        changes = [
            f"{old} as {new}" for old, new in self.table.items() if old not in (new, self.convention.ignore)
        ]
        return self.convention.source + f", reading {', '.join(changes)}" * bool(changes)

    def as_noted(self, edition: str | None) -> Self:
        if not (edition and self.edition and self.follows_notes):
            return self
        return replace(self, convention=Convention.of_edition(get_edition(edition)), relabel={})

    def read(self, candidates: Sequence[Path]) -> Volume:
        volume = read_only_candidate(candidates, f"the {self.role}", labels.read_labels)
        side = self.as_noted(volume.edition)
        owner = side.convention.source
        if lacking := [
            str(tissue) for value, tissue in side.convention.tissues.items() if value not in side.table
        ]:
            owner += f" without {' and '.join(lacking)}"
        labels.check_values(volume.voxels, side.table, str(candidates[0]), owner, _FIXES[self.role])
        return replace(volume, voxels=labels.translate(volume.voxels, side.table))


def sidecar_of(path: Path) -> Path | None:
    """A TIFF file has no geometry, so nnU-Net writes its spacing to a JSON file beside it."""
    return path.with_suffix(".json") if path.suffix.lower() in (".tif", ".tiff") else None


def sidecar_spacing(sidecar: Path) -> tuple[float, ...]:
    match read_json(sidecar) if sidecar.is_file() else None:
        case {"spacing": [int() | float(), int() | float(), int() | float()] as sizes}:
            if all(0 < size < math.inf for size in sizes):
                return tuple(map(float, reversed(sizes)))
    raise InputError(f'{sidecar} must give the mask\'s "spacing" as three positive sizes')


def noted_convention(path: Path) -> Convention | None:
    with suppress(InputError, MemoryError):  # Scoring reports the file, together with all other bad ones.
        if noted := read_volume(path).edition:
            return Convention.of_edition(get_edition(noted))
    return None


def declared_convention(files: Sequence[Path]) -> Convention | None:
    """What dataset.json files say about these label files, which must be the same for all."""
    found = {folder: Convention.near(folder) for folder in dict.fromkeys(path.parent for path in files)}
    (first_folder, first), *others = found.items()
    for folder, other in others:
        if (first and replace(first, source="")) != (other and replace(other, source="")):
            raise InputError(
                f"{first_folder} and {folder} belong to different datasets. Evaluate them apart."
            )
    return first


def find_edition(
    pairs: Sequence[Pair],
    reference: Convention | None,
    prediction: Convention | None,
    relabel: Mapping[int, int],
) -> Edition | None:
    """The references' edition, or None for a dataset with other labels than BraTS's."""
    if reference and reference.edition:
        return reference.edition
    named = [editions_named_by(pair.case) for pair in pairs]
    declared = reference or prediction
    if declared and not declared.edition and not all(named):
        return None
    if reference and not reference.tissues:
        return None
    trained_on = prediction.edition if prediction else None
    if trained_on and all(trained_on.name in names or not names for names in named):
        return trained_on
    candidates = candidate_editions(pair.case for pair in pairs)
    if len(candidates) == 1 or all(each.labels == candidates[0].labels for each in candidates):
        return candidates[0]
    values = set(candidates[-1].values) if reference and len(reference.tissues) > 3 else set()
    for pair in () if reference else pairs:
        values |= {relabel.get(value, value) for value in _stored_values(pair.references[0])}
        if values >= set(candidates[-1].values):
            break
    edition = edition_with_labels(candidates, values)
    if not reference and edition.region("ET") != candidates[-1].region("ET"):
        raise InputError(
            f"The cases fit {edition.name} and {candidates[-1].name}, whose labels differ. {ASK_FOR_EDITION}"
        )
    return edition


def _stored_values(path: Path) -> set[int]:
    try:
        return set(labels.count_labels(labels.read_labels(path).voxels))
    except (InputError, MemoryError):
        return set()  # Scoring reports the file, together with all other bad ones.
