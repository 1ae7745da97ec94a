"""G2MCIM, the graph of modalities (eq. 3-11), and the stem that it is the centre of."""

import torch
from torch import Tensor, nn

from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.gmln.modality_encoder import (
    MODALITY_CHANNELS,
    ModalityEncoders,
    ModalityProjections,
)


class GraphInteraction(nn.Module):
    """Averages V [B, M, 16] -> edge weights S [B, target, source, 16], which sum to 1 over the sources.

    A_ij = phi_i([v_i, v_j])  (5-7)
    S_ij = softmax_j(A_ij)    (8)

    Modalities that are `absent` [B, M] are no source. As targets, they still receive from the others.
    """

    def __init__(self, modalities: int) -> None:
        super().__init__()
        pair = 2 * MODALITY_CHANNELS
        self.relations = nn.ModuleList(  # eq. 6
            nn.Sequential(nn.Linear(pair, pair), nn.LeakyReLU(), nn.Linear(pair, MODALITY_CHANNELS))
            for _ in range(modalities)
        )

    def forward(self, averages: Tensor, absent: Tensor | None = None) -> Tensor:
        pairs = torch.cat(torch.broadcast_tensors(averages[:, :, None], averages[:, None]), -1)  # eq. 5
        by_target = zip(self.relations, pairs.unbind(1), strict=True)
        scores = torch.stack([phi(pair) for phi, pair in by_target], 1)  # eq. 7
        if absent is not None:
            scores = scores.masked_fill(absent[:, None, :, None], -torch.inf)
        return scores.softmax(2)  # eq. 8


class ModalityStem(nn.Module):
    """Encodes each modality, exchanges along the graph and fuses: [B, D, H, W, M] -> 16 channels, perhaps packed.

        U_i = sum_j S_ij * Z_j  (10)
        Y_i = Z_i + U_i         (11)
        output = Conv([Y_1, ..., Y_M])

    The edge weights are the same at every voxel, so eq. 2's convolution, eq. 10-11 and the fusion are
    one small matrix per sample, and the 16 M mixed channels never exist.
    """

    def __init__(self, modalities: int, *, modality_encoders: bool, graph_interaction: bool) -> None:
        super().__init__()
        self.encoders = (ModalityEncoders if modality_encoders else ModalityProjections)(modalities)
        self.graph = GraphInteraction(modalities) if graph_interaction else None
        self.fusion = nn.Linear(modalities * MODALITY_CHANNELS, MODALITY_CHANNELS)
        self.expects_absent_channels = False

    def forward(self, x: Tensor) -> Tensor:
        z = self.encoders(x)
        fusion = self.fusion.weight.unflatten(1, (x.shape[-1], -1)).expand(
            len(x), -1, -1, -1
        )  # [B, out, M, 16]
        if self.graph is not None:
            edges = self.graph(z.average(), _absent(x) if self.expects_absent_channels else None)
            fusion = fusion + (fusion[:, :, :, None] * edges[:, None]).sum(2)  # eq. 10-11
        matrix = (fusion[..., None] * z.matrix).sum(-2)
        return ops.mix_lanes(z.volumes, matrix, self.fusion.bias + (fusion * z.bias).sum((2, 3)))


def _absent(x: Tensor) -> Tensor:
    """[B, M]: the channels that are zero throughout. In a tile outside the scan all are, and none is absent."""
    strongest = x.detach().abs().amax(1).amax(1).amax(1)  # axis by axis, along contiguous memory
    return (strongest == 0) & (strongest.amax(1, keepdim=True) > 0)
