"""Label maps -> what nnU-Net's losses take: labels or regions, at each supervised scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor


@dataclass(frozen=True)
class Targets:
    label_values: list[int]
    regions: Sequence[Sequence[int]] | None
    scales: Sequence[Sequence[float]] | None

    @classmethod
    def of(cls, labels: LabelManager, scales: Sequence[Sequence[float]] | None) -> "Targets":
        ignored = [labels.ignore_label] if labels.has_ignore_label else []
        values = [int(value) for value in (*labels.all_labels, *ignored)]
        if not labels.has_regions:
            return cls(values, None, scales)
        return cls(
            values,
            [np.atleast_1d(region).tolist() for region in (*labels.foreground_regions, *ignored)],
            scales,
        )

    def __call__(self, labels: Tensor) -> Tensor | list[Tensor]:
        """`labels` is [B, 1, D, H, W], and -1 outside the case."""
        labels = labels.clamp(min=0).to(torch.int16)
        if self.scales is None:
            return self._encode(labels)
        sizes = (
            [max(1, round(side * factor)) for side, factor in zip(labels.shape[2:], scale, strict=True)]
            for scale in self.scales
        )
        return [self._encode(shrink(labels, size)) for size in sizes]

    def _encode(self, labels: Tensor) -> Tensor:
        if self.regions is None:
            return labels
        return torch.cat(
            [reduce(torch.logical_or, (labels == value for value in region)) for region in self.regions], 1
        )


def shrink(labels: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(size) == labels.shape[2:]:
        return labels
    return F.interpolate(labels.float(), tuple(size), mode="nearest-exact").to(labels.dtype)
