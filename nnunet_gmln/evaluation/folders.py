"""Scores predicted label files against their references."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_gmln.brats.editions import Edition
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.metrics import METRICS
from nnunet_gmln.evaluation.pairing import Pair, Pairing, pair_files
from nnunet_gmln.evaluation.permutation import Confusion
from nnunet_gmln.evaluation.protocols import Protocol
from nnunet_gmln.evaluation.rules import Options, Rules, blamed_on
from nnunet_gmln.evaluation.scoring import Scores
from nnunet_gmln.files import csv_text, write_text
from nnunet_gmln.scans.checking import CaseError
from nnunet_gmln.scans.names import listed
from nnunet_gmln.scans.parallel import Progress, map_cases

_SINCE_2026 = ("lesion_nsd", "lesion_f1", "large_lesion_f1", "small_lesion_f1")
COLUMNS = (
    *("case", "region"),
    *(metric for metric in METRICS if metric not in _SINCE_2026),
    *("tp", "fp", "fn", "reference_ml", "prediction_ml", "protocol", "challenge", "edition"),
    *_SINCE_2026,  # last, so that the others keep their places
    "problem",
)
NO_PREDICTION = "it has no prediction"


@dataclass(frozen=True)
class Evaluation:
    scores: Mapping[str, Scores]  # by case
    rules: Rules
    pairing: Pairing
    noted: Mapping[str, str]  # by case, the edition that its prediction's header names
    problems: Mapping[str, str]  # by case, why it has no scores

    @property
    def protocol(self) -> Protocol:
        return self.rules.protocol

    @property
    def edition(self) -> Edition | None:
        return self.rules.edition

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
        unscored = [{"case": case, "problem": problem} for case, problem in self.problems.items()]
        write_text(Path(path), csv_text([*self.rows, *unscored], COLUMNS))


class IncompleteEvaluation(InputError):
    """Some cases could not be scored. `evaluation` holds the others."""

    def __init__(self, message: str, evaluation: Evaluation) -> None:
        super().__init__(message)
        self.evaluation = evaluation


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
    """Scores two files or two folder trees. docs/evaluation.md has the options."""
    pairing = pair_files(Path(reference), Path(prediction))
    options = Options(edition, protocol, prediction_edition, dataset_json, relabel or {}, trust_voxel_order)
    rules = Rules.of(pairing.pairs, options)

    def score_pair(pair: Pair) -> tuple[str, Scores, Confusion, str | None]:
        with blamed_on(pair.case):
            masks = rules.masks(pair.predictions, rules.reference.read(pair.references))
            return pair.case, rules.score(masks), rules.confusion(masks), masks.noted

    results, errors = map_cases(score_pair, pairing.pairs, workers, progress)
    rules.check_labels([(voxels, noted) for _, _, voxels, noted in results])
    missing = () if only_predicted else pairing.unpredicted
    evaluation = Evaluation(
        {case: scores for case, scores, _, _ in results},
        rules,
        pairing,
        {case: noted for case, _, _, noted in results if noted and rules.prediction.follows_notes},
        problems_by_case(errors) | dict.fromkeys(missing, NO_PREDICTION),
    )
    if evaluation.problems:
        raise IncompleteEvaluation(describe_problems(evaluation.problems, len(results)), evaluation)
    return evaluation


def problems_by_case(errors: Sequence[InputError]) -> dict[str, str]:
    """Of `map_cases`, for a job within `blamed_on`."""
    return {error.case: "; ".join(error.problems) for error in errors if isinstance(error, CaseError)}


def describe_problems(problems: Mapping[str, str], scored: int) -> str:
    """Cases with the same problem share a line."""
    cases: dict[str, list[str]] = {}
    for case, problem in problems.items():
        cases.setdefault(problem, []).append(case)
    lines = [f"{len(problems)} of {len(problems) + scored} cases cannot be scored."]
    lines += [f"{listed(alike)}: {problem}" for problem, alike in cases.items()]
    if any(NO_PREDICTION in problem for problem in cases):
        lines.append("To score a subset, such as one fold, give --only-predicted.")
    return "\n".join(lines)
