"""The outcome of a comparison, from which every table and figure is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from nnunet_gmln.comparison.statistics import Difference
from nnunet_gmln.evaluation.metrics import Metric
from nnunet_gmln.evaluation.protocols import Protocol
from nnunet_gmln.evaluation.scoring import Scores


@dataclass(frozen=True)
class Cost:
    """Of one fold. None where the results do not tell."""

    parameters: float | None = None
    steps: float | None = None
    training_seconds: float | None = None
    memory_bytes: float | None = None
    seconds_per_case: float | None = None
    device: str | None = None


@dataclass(frozen=True)
class Curve:
    seconds: Sequence[float]
    pseudo_dice: Sequence[float]


@dataclass
class Row:
    name: str
    kind: Literal["run", "ensemble", "postprocessed"]
    folds: Mapping[str, int]  # by case
    scores: Mapping[str, Scores]  # by case
    cost: Cost
    source: str
    against: str | None = None
    differences: Sequence[Difference] = ()  # by column, with corrected p
    notes: list[str] = field(default_factory=list)
    curves: Sequence[Curve] = ()

    def values(self, metric: Metric, cases: Sequence[str] | None = None) -> np.ndarray:
        """[cases, columns]. With several regions, the first column is their mean."""
        table = np.array([metric.values(self.scores[case]) for case in cases or self.scores])
        return np.column_stack([table.mean(axis=1), table]) if table.shape[1] > 1 else table

    def shared_cases(self, other: "Row") -> list[str]:
        return sorted(self.scores.keys() & other.scores.keys())


@dataclass(frozen=True)
class Example:
    rank: str
    case: str
    pictures: Sequence[tuple[str, np.ndarray]]  # caption and RGB


@dataclass(frozen=True)
class EdgeWeights:
    run: str
    modalities: Sequence[str]
    weights: np.ndarray  # [samples, target, source, channel]


@dataclass(frozen=True)
class Findings:
    dataset: str
    protocol: Protocol
    metric: Metric
    margin: float
    rows: Sequence[Row]
    patients: Mapping[str, str]  # by case
    notes: Sequence[str] = ()
    examples: Sequence[Example] = ()
    label_names: Mapping[int, str] = field(default_factory=dict)
    edges: Sequence[EdgeWeights] = ()

    @property
    def columns(self) -> list[str]:
        regions = list(self.protocol.regions)
        return ["Mean of regions", *regions] if len(regions) > 1 else regions

    def row(self, name: str) -> Row:
        return next(row for row in self.rows if row.name == name)
