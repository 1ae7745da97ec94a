"""M2AE, the modality-aware adaptive encoder (eq. 1-2)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnunet_gmln.architectures import ops

MODALITY_CHANNELS = 16

_BRANCHES = 4


class ModalityFeatures(NamedTuple):
    """Z_m = matrix[m] @ concat(lane m of each volume) + bias[m], left unevaluated: all that follows is linear."""

    volumes: list[ops.Lanes]
    matrix: Tensor
    bias: Tensor

    def average(self) -> Tensor:
        """Eq. 4: [B, M, 16]."""
        averages = torch.cat([volume.average() for volume in self.volumes], -1)
        return (averages[:, :, None] * self.matrix).sum(-1) + self.bias


class ModalityEncoder(nn.Module):
    """The weights of one modality's M2AE."""

    def __init__(self) -> None:
        super().__init__()
        width = MODALITY_CHANNELS // _BRANCHES
        self.point = _basic_conv(nn.Linear(1, width))
        self.near = nn.Sequential(_basic_conv(nn.Linear(1, width)), _basic_conv(nn.Conv3d(width, width, 3)))
        self.far = nn.Sequential(_basic_conv(nn.Linear(1, width)), _basic_conv(nn.Conv3d(width, width, 5)))
        self.pooled = _basic_conv(nn.Linear(1, width))
        self.norm = nn.GroupNorm(_BRANCHES, MODALITY_CHANNELS)
        self.residual = nn.Linear(MODALITY_CHANNELS, MODALITY_CHANNELS)


class _EachModality(nn.ModuleList):
    @ops.once_per_weights
    def joined(self, layer: str) -> tuple[Tensor, Tensor]:
        """One layer's weights and biases, modality after modality."""
        layers: list[Any] = [modality.get_submodule(layer) for modality in self]
        return torch.cat([one.weight for one in layers]), torch.cat([one.bias for one in layers])


class ModalityEncoders(_EachModality):
    """[B, D, H, W, M] -> each modality's Z. With BasicConv_k a k^3 convolution and a ReLU:

        Y = [BasicConv_1(X), BasicConv_3(BasicConv_1(X)), BasicConv_5(BasicConv_1(X)), BasicConv_1(AvgPool(X))]  (1)
        Z = Conv(ReLU(GroupNorm(Y))) + Y                                                                       (2)

    The modalities run side by side, as lanes. Each of the norm's four groups is one branch, so the branches
    are never concatenated.
    """

    def __init__(self, modalities: int) -> None:
        super().__init__(ModalityEncoder() for _ in range(modalities))

    def forward(self, x: Tensor) -> ModalityFeatures:
        lanes = ops.Lanes.of_channels(x)
        y = [
            lanes.conv_relu(*self._kernel("point.0")),
            lanes.two_convs_relu(self._kernel("near.0.0"), self.joined("near.1.0")),
            lanes.two_convs_relu(self._kernel("far.0.0"), self.joined("far.1.0")),
            lanes.neighbourhood_sums().conv_relu(*self._kernel("pooled.0", 3**3)),
        ]
        norm: Any = self[0].norm
        by_branch = zip(y, *self._norms_by_branch(), strict=True)
        plain, normalised = zip(
            *(branch.with_norm_relu(w, b, norm.eps) for branch, w, b in by_branch), strict=True
        )
        return ModalityFeatures([*plain, *normalised], *self._identity_beside_residual())

    @ops.once_per_weights
    def _kernel(self, layer: str, divisor: int = 1) -> tuple[Tensor, Tensor]:
        weight, bias = self.joined(layer)
        return (weight / divisor if divisor > 1 else weight)[..., None, None, None], bias

    @ops.once_per_weights
    def _norms_by_branch(self) -> list[tuple[Tensor, ...]]:
        return [
            p.view(len(self), _BRANCHES, -1).transpose(0, 1).flatten(1).unbind() for p in self.joined("norm")
        ]

    @ops.once_per_weights
    def _identity_beside_residual(self) -> tuple[Tensor, Tensor]:
        weight, bias = (p.unflatten(0, (len(self), -1)) for p in self.joined("residual"))
        identity = torch.eye(MODALITY_CHANNELS, device=weight.device, dtype=weight.dtype)
        return torch.cat([identity.expand_as(weight), weight], -1), bias


class ModalityProjections(_EachModality):
    """The 1x1x1 convolutions that stand in for M2AE in the ablations."""

    def __init__(self, modalities: int) -> None:
        super().__init__(nn.Linear(1, MODALITY_CHANNELS) for _ in range(modalities))

    def forward(self, x: Tensor) -> ModalityFeatures:
        weight, bias = (p.unflatten(0, (len(self), -1)) for p in self.joined(""))
        return ModalityFeatures([ops.Lanes.of_channels(x)], weight, bias)


def _basic_conv(conv: nn.Module) -> nn.Sequential:
    return nn.Sequential(conv, nn.ReLU())
