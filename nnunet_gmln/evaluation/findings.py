"""The outcome of a comparison, from which every table and figure is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.protocols import Protocol
from nnunet_gmln.evaluation.scoring import Scores
from nnunet_gmln.evaluation.statistics import Difference

_TITLES = {"dice": "Dice", "hd95": "HD95", "nsd_05": "NSD at 0.5 mm", "nsd_10": "NSD at 1 mm"}


@dataclass(frozen=True)
class Metric:
    key: str

    @classmethod
    def of(cls, protocol: Protocol, key: str | None = None) -> Self:
        """By default the one that the challenge ranks by."""
        known = [name for name in _TITLES if protocol.with_nsd or "nsd" not in name]
        known += [f"lesion_{name}" for name in known if protocol.lesion_rules]
        if key is not None and key.lower() not in known:
            raise InputError(f"The protocol {protocol} has no metric {key!r}, only: {', '.join(known)}.")
        return cls(key.lower() if key else "lesion_dice" if protocol.lesion_rules else "dice")

    @property
    def higher_is_better(self) -> bool:
        return "hd95" not in self.key

    @property
    def unit(self) -> str:
        return "points" if self.higher_is_better else "mm"

    @property
    def title(self) -> str:
        name = "Lesion-wise " * self.key.startswith("lesion_") + _TITLES[self.key.removeprefix("lesion_")]
        return f"{name} ({'%' if self.higher_is_better else 'mm'})"

    def values(self, scores: Scores) -> list[float]:
        """By region, in the metric's unit."""
        return [region[self.key] * (100 if self.higher_is_better else 1) for region in scores.values()]

    def merit(self, scores: Scores) -> float:
        values = self.values(scores)
        return sum(values) / len(values) * (1 if self.higher_is_better else -1)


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
