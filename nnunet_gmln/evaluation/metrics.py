"""The table of metrics: each one's title, unit and direction."""

from dataclasses import dataclass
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
    needs_nsd: bool = False
    needs_lesions: bool = False
    ranks: bool = True  # whether it is defined for every case

    @staticmethod
    def of(protocol: Protocol, key: str | None = None) -> "Metric":
        """By default the one that the challenge ranks by."""
        known = [
            metric.key
            for metric in METRICS.values()
            if metric.ranks and (protocol.with_nsd or not metric.needs_nsd)
            and (protocol.lesion_rules or not metric.needs_lesions)
        ]  # fmt: skip
        if key is not None and key.lower() not in known:
            raise InputError(f"The protocol {protocol} has no metric {key!r}, only: {', '.join(known)}.")
        return METRICS[key.lower() if key else "lesion_dice" if protocol.lesion_rules else "dice"]

    @property
    def is_share(self) -> bool:
        return self.unit == "points"

    @property
    def title(self) -> str:
        return f"{self.name} ({'%' if self.is_share else self.unit})"

    def values(self, scores: "Scores") -> list[float]:
        """By region, in the metric's unit."""
        return [region[self.key] * (100 if self.is_share else 1) for region in scores.values()]

    def merit(self, scores: "Scores") -> float:
        values = self.values(scores)
        return sum(values) / len(values) * (1 if self.higher_is_better else -1)


METRICS = {
    metric.key: metric
    for metric in (
        Metric("dice", "Dice"),
        Metric("hd95", "HD95", "mm", higher_is_better=False),
        Metric("lesion_dice", "Lesion-wise Dice", needs_lesions=True),
        Metric("lesion_hd95", "Lesion-wise HD95", "mm", higher_is_better=False, needs_lesions=True),
        Metric("sensitivity", "Sensitivity", ranks=False),
        Metric("specificity", "Specificity", ranks=False),
        Metric("nsd_05", "NSD at 0.5 mm", needs_nsd=True),
        Metric("nsd_10", "NSD at 1 mm", needs_nsd=True),
        Metric("lesion_nsd_05", "Lesion-wise NSD at 0.5 mm", needs_nsd=True, needs_lesions=True),
        Metric("lesion_nsd_10", "Lesion-wise NSD at 1 mm", needs_nsd=True, needs_lesions=True),
    )
}
