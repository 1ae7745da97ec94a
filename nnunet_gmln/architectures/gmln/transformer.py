"""The hierarchical Transformer, with SegFormer3D's published sizes. Tokens stay [B, D, H, W, C]."""

from torch import Tensor, nn

from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.layers import Conv, DepthwiseConv, LayerNorm, NarrowConv, Pointwise

HEAD_WIDTH = 32
_KEY_REDUCTIONS = (4, 2, 1, 1)
_EXPANSION = 4


class ReducedAttention(nn.Module):
    """Self-attention whose keys and values come from a grid that is `reduction` times coarser."""

    def __init__(self, width: int, heads: int, reduction: int) -> None:
        super().__init__()
        self.heads = heads
        self.reduce: nn.Module = nn.Identity()
        if reduction > 1:
            self.reduce = nn.Sequential(
                Conv(width, width, reduction, stride=reduction, padding=0), LayerNorm(width)
            )
        self.query = Pointwise(width, width)
        self.key_value = Pointwise(width, 2 * width)
        self.output = Pointwise(width, width)

    def forward(self, x: Tensor) -> Tensor:
        key, value = self.key_value(self.reduce(x)).chunk(2, -1)
        return self.output(ops.attention(self.query(x), key, value, self.heads))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, reduction: int) -> None:
        super().__init__()
        hidden = _EXPANSION * width
        self.attention_norm = LayerNorm(width)
        self.attention = ReducedAttention(width, heads, reduction)
        self.feed_forward_norm = LayerNorm(width)
        self.feed_forward = nn.Sequential(
            Pointwise(width, hidden), DepthwiseConv(hidden), nn.GELU(), Pointwise(hidden, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return ops.recomputed(self, lambda: self._layers(x), x, stride=4)  # only the first stage's are large

    def _layers(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed_forward(self.feed_forward_norm(x))


class TransformerStage(nn.Module):
    """An overlapping embedding that shrinks the grid, then the blocks. Stage 0 gives 1/4 of the input's size."""

    def __init__(self, index: int, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = (
            NarrowConv(inputs, width, 7, stride=4) if index == 0 else Conv(inputs, width, 3, stride=2)
        )
        self.embedding_norm = LayerNorm(width)
        self.blocks = nn.Sequential(
            *(TransformerBlock(width, width // HEAD_WIDTH, _KEY_REDUCTIONS[index]) for _ in range(depth))
        )
        self.norm = LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.blocks(self.embedding_norm(self.embedding(x))))
