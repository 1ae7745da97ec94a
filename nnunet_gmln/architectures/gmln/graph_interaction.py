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
    """

    def __init__(self, modalities: int) -> None:
        super().__init__()
        pair = 2 * MODALITY_CHANNELS
        self.relations = nn.ModuleList(  # eq. 6
            nn.Sequential(nn.Linear(pair, pair), nn.LeakyReLU(), nn.Linear(pair, MODALITY_CHANNELS))
            for _ in range(modalities)
        )

    def forward(self, averages: Tensor) -> Tensor:
        pairs = torch.cat(torch.broadcast_tensors(averages[:, :, None], averages[:, None]), -1)  # eq. 5
        scores = [phi(pair) for phi, pair in zip(self.relations, pairs.unbind(1), strict=True)]  # eq. 7
        return torch.stack(scores, 1).softmax(2)  # eq. 8


class ModalityStem(nn.Module):
    """Encodes each modality, exchanges features along the graph and fuses: [B, D, H, W, M] -> 16 channels.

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

    def forward(self, x: Tensor) -> Tensor:
        z = self.encoders(x)
        fusion = self.fusion.weight.unflatten(1, (x.shape[-1], -1)).expand(
            len(x), -1, -1, -1
        )  # [B, out, M, 16]
        if self.graph is not None:
            edges = self.graph(z.average())
            fusion = fusion + (fusion[:, :, :, None] * edges[:, None]).sum(2)  # eq. 10-11
        matrix = (fusion[..., None] * z.matrix).sum(-2)
        return ops.mix_lanes(z.volumes, matrix, self.fusion.bias + (fusion * z.bias).sum((2, 3)))
