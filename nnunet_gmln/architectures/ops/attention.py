"""Multi-head attention on [B, ..., C]."""

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN's backend, PyTorch's choice on recent GPUs, gives NaN gradients for a finite loss on few tokens.
SAFE_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    by_head = [t.flatten(1, -2).unflatten(-1, (heads, -1)).transpose(1, 2) for t in (query, key, value)]
    with sdpa_kernel(SAFE_BACKENDS):
        attended = F.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2])
    return attended.transpose(1, 2).reshape(query.shape)
