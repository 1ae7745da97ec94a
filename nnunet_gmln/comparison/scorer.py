"""Scores a mask as it is, and after each candidate post-processing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from nnunet_gmln.brats.editions import Tissue
from nnunet_gmln.brats.postprocessing import Postprocessing, distinct_outcomes
from nnunet_gmln.brats.record import Record
from nnunet_gmln.evaluation.metrics import Metric
from nnunet_gmln.evaluation.rules import Masks, Rules
from nnunet_gmln.evaluation.scoring import Scores, score
from nnunet_gmln.scans.masks import bounding_box
from nnunet_gmln.scans.volumes import Volume

# Mildest first, which is also how ties are broken. The first changes nothing.
CANDIDATES = [
    Postprocessing(*ml) for ml in product((0, 0.02, 0.05, 0.1, 0.25, 0.5, 1), (0, 0.05, 0.1, 0.2, 0.5, 1))
]

Outcomes = Sequence[Scores]  # of one case, by candidate


@dataclass(frozen=True)
class Scorer:
    rules: Rules
    postprocess: bool = False

    @cached_property
    def record(self) -> Record | None:
        """For masks in the edition's values; None if they are not post-processed."""
        edition = self.rules.edition
        if not (self.postprocess and edition and Tissue.ENHANCING in edition.labels):
            return None
        return Record(edition, {value: value for value in edition.values}, None, {})

    @property
    def identity(self) -> str:
        """All that the scores depend on, beside the files."""
        rules = self.rules
        sides = [(side.table, side.follows_notes) for side in (rules.reference, rules.prediction)]
        options = rules.options.prediction_edition, rules.options.trust_voxel_order, rules.is_declared
        return repr((rules.protocol, rules.edition, sides, options, self.record and CANDIDATES))

    def score(self, files: Sequence[Path], reference: Volume) -> dict[str, Any]:
        """As JSON holds it: each distinct outcome's scores, which of them each candidate has, and more facts."""
        masks = self.rules.masks(files, reference)
        distinct, which = (
            self._outcomes(masks, self.record) if self.record else ([self.rules.score(masks)], [0])
        )
        return {
            "distinct": distinct,
            "which": which,
            "spacing": masks.spacing,
            "noted": masks.noted,
            "confusion": [[*values, count] for values, count in self.rules.confusion(masks).items()],
        }

    def _outcomes(self, masks: Masks, record: Record) -> tuple[list[Scores], list[int]]:
        protocol, predicted = self.rules.protocol, masks.predicted.T
        box, known = bounding_box(predicted), dict[tuple[str, bytes], dict[str, float]]()
        distinct, which = list[Scores](), dict[int, int]()
        for mask, candidates in distinct_outcomes(CANDIDATES, predicted, record, prod(masks.spacing) / 1000):
            # Most candidates leave most regions as they are. Where regions join each other's lesions, all count.
            keys = {
                name: (
                    name,
                    (mask[box] if protocol.joins else np.isin(mask[box], values, kind="sort")).tobytes(),
                )
                for name, values in protocol.regions.items()
            }
            changed = {name: protocol.regions[name] for name, key in keys.items() if key not in known}
            fresh = score(masks.true, mask.T, masks.spacing, replace(protocol, regions=changed))
            known |= {keys[name]: values for name, values in fresh.items()}
            which |= dict.fromkeys(candidates, len(distinct))
            distinct.append({name: known[key] for name, key in keys.items()})
        return distinct, [which[index] for index in sorted(which)]


def by_candidate(scored: Mapping[str, Any]) -> Outcomes:
    return [scored["distinct"][index] for index in scored["which"]]


class Fitter:
    def __init__(self, outcomes: Mapping[str, Outcomes], metric: Metric) -> None:
        distinct = {id(scores): scores for candidates in outcomes.values() for scores in candidates}
        merits = {key: metric.merit(scores) for key, scores in distinct.items()}
        self._merits = {
            case: [merits[id(scores)] for scores in candidates] for case, candidates in outcomes.items()
        }

    def best_on(self, cases: Sequence[str]) -> int:
        """The index of the candidate with the best mean over these cases."""
        means = list(map(fmean, zip(*(self._merits[case] for case in cases), strict=True)))
        return means.index(max(means))

    def by_fold(self, folds: Mapping[str, int]) -> dict[int, int]:
        """For each fold, the candidate that does best on the others. Empty if there are no others."""
        own = sorted({folds[case] for case in self._merits})
        if len(own) < 2:
            return {}
        return {fold: self.best_on([case for case in self._merits if folds[case] != fold]) for fold in own}
