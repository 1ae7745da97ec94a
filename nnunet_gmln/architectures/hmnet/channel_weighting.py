"""The LCC block with its two weighting units (section 2.2). Branches are lists of [B, D, H, W, C]."""

from collections.abc import Sequence
from math import log2

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.hmnet.units import depthwise_unit

_SPATIAL_REDUCTION = 4


class CrossResolutionWeighting(nn.Conv1d):
    """CWU: weights each channel by the global averages of its neighbours, across all branches."""

    def __init__(self, widths: Sequence[int]) -> None:
        size = int(log2(sum(widths)) / 2 + 0.5) | 1  # eq. 1, raised to an odd number
        super().__init__(1, 1, size, bias=False)
        self.widths = list(widths)

    def forward(self, branches: Sequence[Tensor]) -> list[Tensor]:  # type: ignore[override]
        averages = torch.cat([ops.global_average(x) for x in branches], 1)
        size = self.kernel_size[0]
        windows = F.pad(averages, (size // 2, size // 2)).unfold(1, size, 1)
        weights = (windows * self.weight.flatten()).sum(-1).sigmoid().split(self.widths, 1)
        return [ops.gate_(x, weight) for x, weight in zip(branches, weights, strict=True)]


class SpatialWeighting(nn.Module):
    """SWU (eq. 2): weights each channel by the global averages of its own branch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = width // _SPATIAL_REDUCTION
        self.weights = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return ops.gate_(x, self.weights(ops.global_average(x)))


class ConditionalChannelWeighting(nn.Module):
    """LCC (table 2): half of each branch passes CWU, a depthwise 3^3 and SWU; the other half is kept."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        halves = [width // 2 for width in widths]
        self.cross_resolution = CrossResolutionWeighting(halves)
        self.branches = nn.ModuleList(
            nn.Sequential(depthwise_unit(half), SpatialWeighting(half)) for half in halves
        )

    def forward(self, branches: Sequence[Tensor]) -> list[Tensor]:
        halves = [x.chunk(2, -1) for x in branches]
        weighted = self.cross_resolution([active.contiguous() for _, active in halves])
        return [
            ops.interleave(kept, layers(active))  # concatenation and channel shuffle
            for (kept, _), active, layers in zip(halves, weighted, self.branches, strict=True)
        ]
