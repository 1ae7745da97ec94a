"""Scores predicted label files against their references."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_gmln.brats.editions import ASK_FOR_EDITION, Edition, get_edition
from nnunet_gmln.brats.labels import on_grid
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.conventions import Convention
from nnunet_gmln.evaluation.metrics import METRICS
from nnunet_gmln.evaluation.pairing import Pair, Pairing, pair_files
from nnunet_gmln.evaluation.permutation import Confusion, check_not_permuted, confusion
from nnunet_gmln.evaluation.protocols import Protocol, get_protocol, plain_protocol
from nnunet_gmln.evaluation.reading import IGNORED, Side, declared_convention, find_edition
from nnunet_gmln.evaluation.scoring import Scores, score
from nnunet_gmln.files import csv_text, write_text
from nnunet_gmln.scans.checking import CaseError
from nnunet_gmln.scans.names import listed
from nnunet_gmln.scans.parallel import Progress, map_cases

COLUMNS = (
    "case",
    "region",
    *METRICS,
    "tp",
    "fp",
    "fn",
    "reference_ml",
    "prediction_ml",
    "protocol",
    "challenge",
    "edition",
)


@dataclass(frozen=True)
class Evaluation:
    scores: Mapping[str, Scores]  # by case
    protocol: Protocol
    edition: Edition | None
    reference: Side
    prediction: Side
    pairing: Pairing

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One for each case and region, ready for `pandas.DataFrame`."""
        common = {
            "protocol": self.protocol.name,
            "challenge": self.protocol.challenge,
            "edition": self.edition.name if self.edition else None,
        }
        return [
            {"case": case, "region": region, **values, **common}
            for case, regions in self.scores.items()
            for region, values in regions.items()
        ]

    def write_csv(self, path: Path) -> None:
        """Cells are empty where the protocol has no such value or it is undefined."""
        write_text(Path(path), csv_text(self.rows, COLUMNS))


def evaluate(
    reference: Path,
    prediction: Path,
    *,
    edition: str | None = None,
    protocol: str | None = None,
    prediction_edition: str | None = None,
    dataset_json: Path | None = None,
    relabel: Mapping[int, int] | None = None,
    only_predicted: bool = False,
    trust_voxel_order: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Scores two files or two folder trees; one bad case fails all. docs/evaluation.md has the options."""
    pairing = pair_files(Path(reference), Path(prediction))
    _check_complete(pairing, Path(prediction), only_predicted)
    pairs, relabel = pairing.pairs, relabel or {}

    shared = Convention.of_dataset(Path(dataset_json)) if dataset_json else None
    if dataset_json and not shared:
        raise InputError(f"{dataset_json} is not an nnU-Net dataset.json: it declares no background label.")
    of_references = shared or declared_convention([pair.references[0] for pair in pairs])
    if edition and of_references and not of_references.tissues:
        of_references = None
    of_predictions = (
        None if prediction_edition else shared or declared_convention([pair.predictions[0] for pair in pairs])
    )
    chosen = get_edition(edition) if edition else find_edition(pairs, of_references, of_predictions, relabel)
    if prediction_edition:
        of_predictions = Convention.of_edition(get_edition(prediction_edition))
    if chosen:
        rules, default = get_protocol(chosen, protocol), Convention.of_edition(chosen)
    else:
        rules, default = _plain_labels(of_references, of_predictions, protocol)
    sides = (
        Side.of("reference", of_references or default, chosen, relabel, "check --edition, or give --relabel"),
        Side.of(
            "prediction",
            of_predictions or default,
            chosen,
            {} if of_predictions and not shared else relabel,
            "name the predictions' convention with --prediction-edition",
        ),
    )

    job = partial(_score_pair, sides=sides, protocol=rules, trust_voxel_order=trust_voxel_order)
    results, errors = map_cases(job, pairs, workers, progress)
    if errors:
        raise InputError(
            f"{len(errors)} of {len(pairs)} cases cannot be scored.\n" + "\n".join(map(str, errors))
        )
    if not prediction_edition and not (of_references and of_predictions):
        check_not_permuted(sum((voxels for _, voxels in results), Counter()))
    scores = {pair.case: scores for pair, (scores, _) in zip(pairs, results, strict=True)}
    return Evaluation(scores, rules, chosen, *sides, pairing)


def _check_complete(pairing: Pairing, prediction: Path, only_predicted: bool) -> None:
    if not pairing.pairs:
        raise InputError(
            f"No prediction is named after a reference case: the references are named like "
            f"{pairing.unpredicted[0]}, the predictions like {pairing.unreferenced[0]}."
        )
    if pairing.unpredicted and not only_predicted:
        raise InputError(
            f"{prediction} lacks the prediction for {len(pairing.unpredicted)} of "
            f"{len(pairing.unpredicted) + len(pairing.pairs)} cases: {listed(pairing.unpredicted)}. "
            "To score a subset, such as one fold, give --only-predicted."
        )


def _plain_labels(
    reference: Convention | None, prediction: Convention | None, protocol: str | None
) -> tuple[Protocol, Convention]:
    declared = reference or prediction
    if declared is None or declared.regions is None:
        raise InputError(f"The labels' meaning is unknown. {ASK_FOR_EDITION}")
    if declared.tissues and not reference:
        raise InputError(
            f"The predictions have BraTS labels, but the references' edition is unknown. {ASK_FOR_EDITION}"
        )
    if prediction and prediction.regions != declared.regions:
        raise InputError(f"{declared.source} and {prediction.source} declare different labels.")
    if protocol not in (None, "legacy"):
        raise InputError(f"The protocol {protocol} needs BraTS labels. {ASK_FOR_EDITION}")
    return plain_protocol(declared.regions), declared


def _score_pair(
    pair: Pair, sides: tuple[Side, Side], protocol: Protocol, trust_voxel_order: bool
) -> tuple[Scores, Confusion]:
    volumes, problems = [], []
    for side, candidates in zip(sides, (pair.references, pair.predictions), strict=True):
        try:
            volumes.append(side.read(candidates))
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise CaseError(pair.case, problems)
    reference, prediction = volumes
    try:
        predicted = on_grid(
            prediction,
            reference.grid,
            str(pair.predictions[0]),
            "the reference",
            trust_voxel_order=trust_voxel_order,
        )
    except InputError as error:
        raise CaseError(pair.case, [str(error)]) from error
    true = reference.voxels
    if sides[0].convention.ignore is not None:
        true, predicted = (np.where(true == IGNORED, 0, labels) for labels in (true, predicted))
    # The official scorers take the prediction's spacing, and number lesions in NIfTI's axis order.
    spacing = (
        prediction.grid.spacing
        if prediction.grid.direction == reference.grid.direction
        else reference.grid.spacing
    )
    voxels = confusion(true, predicted) if protocol.challenge else Counter()
    return score(true.T, predicted.T, spacing, protocol), voxels
