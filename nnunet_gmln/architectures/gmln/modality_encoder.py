"""M2AE, the modality-aware adaptive encoder (eq. 1-2)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.layers import NarrowConv, Pointwise

MODALITY_CHANNELS = 16


class ModalityFeatures(NamedTuple):
    """Z = matrix @ concat(volumes) + bias, left unevaluated because all that follows it is linear too."""

    volumes: list[Callable[[], Tensor]]
    matrix: Tensor
    bias: Tensor

    def average(self) -> Tensor:
        """Eq. 4: [B, 16]."""
        return (
            torch.cat([ops.global_average(volume()) for volume in self.volumes], 1) @ self.matrix.T
            + self.bias
        )


class ModalityEncoder(nn.Module):
    """[B, D, H, W, 1] -> Y, the four branches of eq. 1, and Z = Conv(ReLU(GN(Y))) + Y of eq. 2."""

    def __init__(self) -> None:
        super().__init__()
        width = MODALITY_CHANNELS // 4
        self.point = _basic_conv(Pointwise(1, width))
        self.near = nn.Sequential(_basic_conv(Pointwise(1, width)), _basic_conv(NarrowConv(width, width, 3)))
        self.far = nn.Sequential(_basic_conv(Pointwise(1, width)), _basic_conv(NarrowConv(width, width, 5)))
        self.pooled = _basic_conv(Pointwise(1, width))
        self.norm = nn.GroupNorm(4, MODALITY_CHANNELS)
        self.residual = Pointwise(MODALITY_CHANNELS, MODALITY_CHANNELS)

    def forward(self, x: Tensor) -> ModalityFeatures:
        y = torch.cat([self.point(x), self.near(x), self.far(x), self.pooled(ops.local_average(x))], -1)
        volumes = [lambda: y, ops.group_norm_on_demand(y, self.norm, relu=True)]
        return ModalityFeatures(volumes, self._identity_beside_residual(), self.residual.bias)

    @ops.once_per_weights
    def _identity_beside_residual(self) -> Tensor:
        weight = self.residual.weight
        return torch.cat([torch.eye(MODALITY_CHANNELS, device=weight.device, dtype=weight.dtype), weight], 1)


class ModalityProjection(nn.Linear):
    """The 1x1x1 convolution that stands in for M2AE in the ablations."""

    def __init__(self) -> None:
        super().__init__(1, MODALITY_CHANNELS)

    def forward(self, x: Tensor) -> ModalityFeatures:  # type: ignore[override]
        return ModalityFeatures([lambda: x], self.weight, self.bias)


def _basic_conv(conv: nn.Module) -> nn.Sequential:
    return nn.Sequential(conv, nn.ReLU(inplace=True))
