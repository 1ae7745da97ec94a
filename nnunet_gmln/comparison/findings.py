"""The outcome of a comparison, from which every table and figure is made."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

import numpy as np

from nnunet_gmln.comparison.statistics import Difference
from nnunet_gmln.comparison.verdicts import Judgement
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.metrics import Metric
from nnunet_gmln.evaluation.protocols import Protocol
from nnunet_gmln.evaluation.scoring import Scores

MEAN_OF_REGIONS = "Mean of regions"


@dataclass(frozen=True)
class Endpoint:
    """What decides the verdicts."""

    protocol: Protocol
    metric: Metric
    margin: float
    column: int = 0

    @classmethod
    def of(cls, protocol: Protocol, metric: str | None, region: str | None, margin: float) -> Self:
        chosen = cls(protocol, Metric.of(protocol, metric), margin)
        if region is None:
            return chosen
        names = [name.casefold() for name in chosen.columns]
        if region.casefold() not in names:
            raise InputError(f"There is no region {region!r}, only: {', '.join(protocol.regions)}.")
        return cls(protocol, chosen.metric, margin, names.index(region.casefold()))

    @property
    def columns(self) -> list[str]:
        regions = list(self.protocol.regions)
        return [MEAN_OF_REGIONS, *regions] if len(regions) > 1 else regions

    @property
    def title(self) -> str:
        return f"{self.columns[self.column]}: {self.metric.title}"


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
class Training:
    """How a method was trained, in words. None where the results do not tell."""

    spacing: str | None = None
    patch: str | None = None
    batch: str | None = None
    steps: str | None = None
    optimiser: str | None = None
    seeds: str | None = None
    versions: str | None = None


@dataclass(frozen=True)
class Curve:
    seconds: Sequence[float]
    pseudo_dice: Sequence[float]


@dataclass(frozen=True)
class Repeat:
    """One run of a method."""

    label: str
    scores: Mapping[str, Scores]  # by case


@dataclass
class Cause:
    """How a difference divides between the recipe and the network."""

    control: "Row | None"  # the baseline's network with the method's recipe; None if there is no such row
    remark: str = ""
    recipe: Difference | None = None  # None where it is the same on both sides
    network: Difference | None = None


@dataclass(eq=False)
class Row:
    name: str
    kind: Literal["method", "ensemble", "postprocessed"]
    repeats: Sequence[Repeat]
    source: str
    folds: Mapping[str, int] = field(default_factory=dict)  # by case
    cost: Cost = Cost()
    training: Training = Training()
    curves: Sequence[Curve] = ()
    made_of: Sequence["Row"] = ()
    notes: list[str] = field(default_factory=list)
    is_doubtful: bool = False  # its training went wrong
    against: "Row | None" = None
    differences: Sequence[Difference] = ()  # by column
    judgement: Judgement | None = None
    cause: Cause | None = None
    _tables: dict[str, dict[str, np.ndarray]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def cases(self) -> list[str]:
        return sorted(set().union(*(repeat.scores for repeat in self.repeats)))

    def by_region(self, metric: Metric, cases: Sequence[str] | None = None) -> np.ndarray:
        """[cases, regions], as the mean over the repeats."""
        if metric.key not in self._tables:
            self._tables[metric.key] = {case: self._mean_of_repeats(metric, case) for case in self.cases}
        return np.array([self._tables[metric.key][case] for case in cases or self.cases])

    def values(self, metric: Metric, cases: Sequence[str] | None = None) -> np.ndarray:
        """[cases, columns]"""
        return with_mean(self.by_region(metric, cases))

    def shared_cases(self, *others: "Row") -> list[str]:
        return sorted(set(self.cases).intersection(*(other.cases for other in others)))

    def _mean_of_repeats(self, metric: Metric, case: str) -> np.ndarray:
        values = np.array([metric.values(each.scores[case]) for each in self.repeats if case in each.scores])
        return values[0] if len(values) == 1 else comparable(values, metric).mean(axis=0)


def comparable(values: np.ndarray, metric: Metric) -> np.ndarray:
    """Of several models, along the first axis. One that rightly finds nothing has no value under some protocols.

    Where another model has one, which it got for inventing something, the first counts as perfect.
    """
    undefined = np.isnan(values)
    return np.where(undefined & ~undefined.all(axis=0), metric.perfect, values)


def with_mean(by_region: np.ndarray) -> np.ndarray:
    """With several regions, their mean comes first."""
    return np.column_stack([mean_of(by_region, axis=1), by_region]) if by_region.shape[1] > 1 else by_region


def mean_of(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Over the values that are defined, and NaN if none is."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(values, axis=axis)


@dataclass(frozen=True)
class Example:
    title: str
    pictures: Sequence[tuple[str, np.ndarray]]  # caption and RGB


@dataclass(frozen=True)
class EdgeWeights:
    row: Row
    fold: int
    modalities: Sequence[str]
    weights: np.ndarray  # [samples, target, source, channel]


@dataclass(frozen=True)
class Findings:
    dataset: str
    endpoint: Endpoint
    rows: Sequence[Row]
    patients: Mapping[str, str]  # by case
    spacings: Sequence[Sequence[float]]  # of each case
    notes: Sequence[str]
    problems: Mapping[str, str]  # by case, why it is left out
    label_names: Mapping[int, str]
    examples: Sequence[Example]
    edges: Sequence[EdgeWeights] = ()

    @property
    def metric(self) -> Metric:
        return self.endpoint.metric

    @property
    def methods(self) -> list[Row]:
        return [row for row in self.rows if row.kind == "method"]

    @property
    def folds(self) -> list[int]:
        """None for a test set."""
        return sorted({fold for row in self.rows for fold in row.folds.values()})

    def row(self, name: str) -> Row:
        return next(row for row in self.rows if row.name == name)

    def mean(self, row: Row, cases: Sequence[str] | None = None) -> float:
        """Of the endpoint."""
        return float(mean_of(row.values(self.metric, cases))[self.endpoint.column])
