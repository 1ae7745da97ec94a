"""The blocks that LCC is compared with (tables 6-8), and ours. They treat each branch by itself."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.hmnet.units import dense_unit, depthwise_unit, pointwise_unit


class Bottleneck(nn.Module):
    """HRNet's residual block, a quarter as wide inside."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = width // 4
        self.layers = nn.Sequential(
            pointwise_unit(width, inner, relu=True),
            dense_unit(inner, inner, relu=True),
            pointwise_unit(inner, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.layers(x)).relu_()


class ShuffleBlock(nn.Module):
    """ShuffleNet V2's block in three dimensions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.layers = nn.Sequential(
            pointwise_unit(half, half, relu=True), depthwise_unit(half), pointwise_unit(half, half, relu=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        kept, active = x.chunk(2, -1)
        return ops.interleave(kept, self.layers(active))


class DenseBlock(nn.Module):
    """One dense 3^3 convolution and a shortcut. It has more arithmetic than LCC, but fewer passes over memory."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = dense_unit(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.layers(x)).relu_()


class EachBranch(nn.Module):
    """A block for each branch, or for the `finest` few."""

    def __init__(
        self, block: Callable[[int], nn.Module], widths: Sequence[int], *, finest: int | None = None
    ) -> None:
        super().__init__()
        self.branches = nn.ModuleList(block(width) for width in widths[:finest])

    def forward(self, branches: Sequence[Tensor]) -> list[Tensor]:
        changed = [block(x) for block, x in zip(self.branches, branches, strict=False)]
        return [*changed, *branches[len(changed) :]]
