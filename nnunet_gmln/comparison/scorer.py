"""Scores a validation mask as it is, and after each candidate post-processing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np

from nnunet_gmln.brats.labels import on_grid
from nnunet_gmln.brats.postprocessing import Postprocessing, distinct_outcomes
from nnunet_gmln.brats.record import Record
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.conventions import Convention
from nnunet_gmln.evaluation.metrics import Metric
from nnunet_gmln.evaluation.pairing import Pair
from nnunet_gmln.evaluation.protocols import Protocol, get_protocol, plain_protocol
from nnunet_gmln.evaluation.reading import IGNORED, Side, find_edition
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
    protocol: Protocol
    labels: Side
    record: Record | None  # for masks in the edition's values; None if they are not post-processed

    @classmethod
    def of(
        cls, dataset_json: Path, pairs: Sequence[Pair], protocol: str | None, *, postprocess: bool
    ) -> Self:
        convention = Convention.of_dataset(dataset_json)
        if convention is None or not convention.regions:
            raise InputError(f"{dataset_json} declares no background, or nothing else.")
        edition = find_edition(pairs, convention, convention, {})
        labels = Side.of(
            "mask", convention, edition, {}, "the results are from another version of the dataset"
        )
        if edition is None:
            if protocol not in (None, "legacy"):
                raise InputError(f"The protocol {protocol} needs BraTS labels, which this dataset lacks.")
            return cls(plain_protocol(convention.regions), labels, None)
        record = Record(edition, {value: value for value in edition.values}, None, {})
        return cls(get_protocol(edition, protocol), labels, record if postprocess else None)

    @property
    def label_names(self) -> dict[int, str]:
        """By the values that `read` gives."""
        convention = self.labels.convention
        if self.protocol.challenge:
            return {
                self.labels.table[value]: str(tissue) for value, tissue in sorted(convention.tissues.items())
            }
        single = {values[0]: name for name, values in self.protocol.regions.items() if len(values) == 1}
        every = sorted(set().union(*self.protocol.regions.values()))
        return {value: single.get(value, f"label {value}") for value in every}

    def read(self, path: Path, reference: Volume) -> np.ndarray:
        return on_grid(
            self.labels.read([path]), reference.grid, str(path), "the reference", trust_voxel_order=False
        )

    def score(self, path: Path, reference: Volume) -> dict[str, Any]:
        """Each distinct outcome's scores, and which of them each candidate has."""
        true, predicted = reference.voxels, self.read(path, reference)
        outcomes = (
            distinct_outcomes(CANDIDATES, predicted, self.record, reference.grid.voxel_ml)
            if self.record
            else [(predicted, [0])]
        )
        ignored = true == IGNORED if self.labels.convention.ignore is not None else None
        true = true if ignored is None else np.where(ignored, 0, true)
        box, known = bounding_box(predicted), dict[tuple[str, bytes], dict[str, float]]()
        distinct, which = list[Scores](), dict[int, int]()
        for mask, candidates in outcomes:
            mask = mask if ignored is None else np.where(ignored, 0, mask)
            # Most candidates leave most regions as they are. Where regions join each other's lesions, all count.
            keys = {
                name: (
                    name,
                    (mask[box] if self.protocol.joins else np.isin(mask[box], values, kind="sort")).tobytes(),
                )
                for name, values in self.protocol.regions.items()
            }
            changed = {name: self.protocol.regions[name] for name, key in keys.items() if key not in known}
            fresh = score(true.T, mask.T, reference.grid.spacing, replace(self.protocol, regions=changed))
            known |= {keys[name]: values for name, values in fresh.items()}
            which |= dict.fromkeys(candidates, len(distinct))
            distinct.append({name: known[key] for name, key in keys.items()})
        return {"distinct": distinct, "which": [which[index] for index in sorted(which)]}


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
