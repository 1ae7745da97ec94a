"""Decides on one set of labels for an evaluation, and reads both sides in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from nnunet_gmln.brats import labels
from nnunet_gmln.brats.editions import (
    ASK_FOR_EDITION,
    Edition,
    candidate_editions,
    edition_with_labels,
    editions_named_by,
)
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.conventions import Convention
from nnunet_gmln.evaluation.pairing import Pair
from nnunet_gmln.scans.checking import read_only_candidate
from nnunet_gmln.scans.volumes import Volume

IGNORED = 2**16 - 1  # nnU-Net's ignore label, whatever its stored value


@dataclass(frozen=True)
class Side:
    """Reads references or predictions, translated to the values that are scored."""

    role: str
    convention: Convention
    table: Mapping[int, int]
    fix: str

    @classmethod
    def of(
        cls, role: str, convention: Convention, edition: Edition | None, relabel: Mapping[int, int], fix: str
    ) -> Self:
        if edition and not convention.tissues:
            raise InputError(f"{convention.source} does not name BraTS tissues for the {role}s; {fix}.")
        table = convention.table_to(edition)
        if convention.ignore is not None:
            table[convention.ignore] = IGNORED
        if lacking := [
            str(tissue) for value, tissue in convention.tissues.items() if edition and value not in table
        ]:
            convention = replace(convention, source=f"{convention.source} without {' and '.join(lacking)}")
        return cls(role, convention, labels.with_relabel(table, relabel), fix)

    def read(self, candidates: Sequence[Path]) -> Volume:
        volume = read_only_candidate(candidates, f"the {self.role}", labels.read_labels)
        labels.check_values(volume.voxels, self.table, str(candidates[0]), self.convention.source, self.fix)
        return replace(volume, voxels=labels.translate(volume.voxels, self.table))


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
    except InputError:
        return set()  # Scoring reports the file, together with all other bad ones.
