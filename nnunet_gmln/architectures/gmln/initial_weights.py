"""Initial weights through which fine detail reaches GMLN's decoder from the first step.

The first embedding packs 4^3 voxels into one token. A random kernel blurs them, and the decoder cannot learn to
unpack what the encoder has not yet learnt to keep.
"""

import torch
from torch import nn

from nnunet_gmln.architectures.gmln.transformer import TransformerBlock

# The two halves of a token along one axis, over the embedding's seven taps.
_HALVES = ((0, 0, 0.3, 1, 1, 0.3, 0), (0, 0, 0, 0, 0.3, 1, 1))
_EMBEDDING_NORM = 2.0  # of each kernel: large, so that the first updates do not wipe it out
_DAMPING = 0.1


def keep_fine_detail(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.Conv3d | nn.ConvTranspose3d):
            # A bias would drown what varies between voxels. With one input, it places a ReLU's threshold.
            if module.bias is not None and module.weight[0].numel() > 1:
                nn.init.zeros_(module.bias)
        elif isinstance(module, TransformerBlock):
            for last in ("attention.output", "feed_forward.3"):
                module.get_parameter(f"{last}.weight").mul_(_DAMPING)
    for stage in range(1, 4):
        network.get_parameter(f"decoder.projections.{stage}.weight").mul_(_DAMPING)
    _average_octants(network.get_parameter("encoder.stages.0.embedding.weight"))


def _average_octants(kernel: torch.Tensor) -> None:
    """Each output averages a random mixture of the input's channels over one eighth of its token."""
    halves = kernel.new_tensor(_HALVES)
    mixtures = nn.init.orthogonal_(kernel.new_empty(len(kernel) // 8, kernel.shape[1]))
    octants = torch.einsum("mc,ax,by,dz->mabdcxyz", mixtures, halves, halves, halves).reshape(len(kernel), -1)
    kernel.copy_(_EMBEDDING_NORM * nn.functional.normalize(octants).view_as(kernel))
