"""The table of metrics: each one's title, unit and direction."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.protocols import Protocol

if TYPE_CHECKING:
    from nnunet_gmln.evaluation.scoring import Scores


@dataclass(frozen=True)
class Metric:
    key: str
    name: str
    unit: str = "points"  # of a percentage; scores hold such a metric as a share of 1
    higher_is_better: bool = True
    ranks: bool = True  # whether a comparison may be decided by it

    @staticmethod
    def of(protocol: Protocol, key: str | None = None) -> "Metric":
        """By default lesion-wise Dice, where the protocol has one that counts missed lesions."""
        known = {name: metric for name, metric in metrics_of(protocol).items() if metric.ranks}
        if key is not None and key.lower() not in known:
            raise InputError(f"The protocol {protocol} has no metric {key!r}, only: {', '.join(known)}.")
        by_lesion = protocol.lesion_rules or protocol.small_lesions
        return known[key.lower() if key else "lesion_dice" if by_lesion else "dice"]

    @property
    def is_share(self) -> bool:
        return self.unit == "points"

    @property
    def title(self) -> str:
        return f"{self.name} ({'%' if self.is_share else self.unit})"

    @property
    def sign(self) -> int:
        """Times a difference, it gives the gain."""
        return 1 if self.higher_is_better else -1

    @property
    def perfect(self) -> float:
        return 100 if self.is_share else 0

    def values(self, scores: "Scores") -> list[float]:
        """By region, in the metric's unit. NaN where the protocol leaves it undefined."""
        return [region[self.key] * (100 if self.is_share else 1) for region in scores.values()]

    def merit(self, scores: "Scores") -> float:
        """Higher is better. Nothing went wrong in a region whose value is undefined."""
        values = [self.perfect if math.isnan(value) else value for value in self.values(scores)]
        return self.sign * sum(values) / len(values)


METRICS = {
    metric.key: metric
    for metric in (
        Metric("dice", "Dice"),
        Metric("hd95", "HD95", "mm", higher_is_better=False),
        Metric("lesion_dice", "Lesion-wise Dice"),
        Metric("lesion_hd95", "Lesion-wise HD95", "mm", higher_is_better=False),
        Metric("sensitivity", "Sensitivity", ranks=False),
        Metric("specificity", "Specificity", ranks=False),
        Metric("nsd_05", "NSD at 0.5 mm"),
        Metric("nsd_10", "NSD at 1 mm"),
        Metric("lesion_nsd_05", "Lesion-wise NSD at 0.5 mm"),
        Metric("lesion_nsd_10", "Lesion-wise NSD at 1 mm"),
        Metric("lesion_nsd", "Lesion-wise NSD at one voxel"),
        Metric("lesion_f1", "F1 of lesions"),
        Metric("large_lesion_f1", "F1 of large lesions"),
        Metric("small_lesion_f1", "F1 of small lesions"),
    )
}


def metrics_of(protocol: Protocol) -> dict[str, Metric]:
    keys = {"dice", "hd95", "sensitivity", "specificity"}
    if protocol.lesion_rules or protocol.one_to_one:
        keys |= {"lesion_dice", "lesion_hd95"}
    if protocol.with_nsd:
        keys |= {"nsd_05", "nsd_10", "lesion_nsd_05", "lesion_nsd_10"}
    if protocol.one_to_one:
        keys |= {"nsd_05", "lesion_nsd", "lesion_f1"}
    if protocol.small_lesions:
        keys |= {"large_lesion_f1", "small_lesion_f1"}
    metrics = {key: metric for key, metric in METRICS.items() if key in keys}
    if protocol.one_to_one:  # whose whole-region distances ignore the spacing
        metrics["hd95"] = replace(metrics["hd95"], unit="voxels")
        metrics["nsd_05"] = replace(metrics["nsd_05"], name="NSD at 0.5 voxels")
    return metrics
