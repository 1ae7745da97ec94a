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
    """CWU: a weight for each channel, from the global averages of its neighbours across all branches."""

    def __init__(self, widths: Sequence[int]) -> None:
        size = int(log2(sum(widths)) / 2 + 0.5) | 1  # eq. 1, raised to an odd number
        super().__init__(1, 1, size, bias=False)
        self.widths = list(widths)

    def forward(self, branches: Sequence[Tensor]) -> Sequence[Tensor]:  # type: ignore[override]
        averages = torch.cat([ops.global_average(x) for x in branches], 1)
        size = self.kernel_size[0]
        windows = F.pad(averages, (size // 2, size // 2)).unfold(1, size, 1)
        return (windows * self.weight.flatten()).sum(-1).sigmoid().split(self.widths, 1)


class SpatialWeighting(nn.Module):
    """SWU (eq. 2): a weight for each channel, from the global averages of its own branch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = width // _SPATIAL_REDUCTION
        self.weights = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width), nn.Sigmoid()
        )

    def forward(self, averages: Tensor) -> Tensor:
        return self.weights(averages)


class WeightedDepthwise(nn.Sequential):
    """CWU's weights, a depthwise unit and SWU. Weighting the channels commutes with a depthwise convolution."""

    def __init__(self, width: int) -> None:
        super().__init__(depthwise_unit(width), SpatialWeighting(width))

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        unit, spatial_weighting = self
        convolution, norm = unit.children()
        assert isinstance(norm, nn.GroupNorm)
        return ops.norm_between_gates_(convolution(x), weights, norm, spatial_weighting)


class ConditionalChannelWeighting(nn.Module):
    """LCC (table 2): half of each branch passes CWU, a depthwise 3^3 and SWU; the other half is kept."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        halves = [width // 2 for width in widths]
        self.cross_resolution = CrossResolutionWeighting(halves)
        self.branches = nn.ModuleList(WeightedDepthwise(half) for half in halves)

    def forward(self, branches: Sequence[Tensor]) -> list[Tensor]:
        kept, strided = zip(*(x.chunk(2, -1) for x in branches), strict=True)
        active = [x.contiguous() for x in strided]
        changed = [
            layers(x, weights)
            for layers, x, weights in zip(self.branches, active, self.cross_resolution(active), strict=True)
        ]
        return list(map(ops.interleave, kept, changed))  # concatenation and channel shuffle
