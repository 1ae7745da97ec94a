"""Multi-head attention on [B, ..., C]."""

from math import gcd

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nnunet_gmln.architectures.ops.forms import form_for

# cuDNN's backend, PyTorch's choice on recent GPUs, gives NaN gradients for a finite loss on few tokens.
SAFE_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_QUERIES_OF_A_PIECE = 1024


def attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    by_head = [t.flatten(1, -2).unflatten(-1, (heads, -1)).transpose(1, 2) for t in (query, key, value)]
    pieces = gcd(by_head[0].shape[2], max(1, by_head[0].shape[2] // _QUERIES_OF_A_PIECE))
    if pieces > 1 and form_for(query) != "cpu" and torch.is_grad_enabled():
        # The backward pass shares out the keys, which are few. So pieces of the queries become samples.
        by_head[0] = query.reshape(len(query) * pieces, -1, heads, by_head[0].shape[-1]).transpose(1, 2)
        by_head[1:] = [t[:, None].expand(-1, pieces, -1, -1, -1).flatten(0, 1) for t in by_head[1:]]
    with sdpa_kernel(SAFE_BACKENDS):
        attended = F.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2])
    return attended.transpose(1, 2).reshape(query.shape)
