"""The exchange between resolutions: LMRF (section 2.3, table 3) and the fusions it is compared with."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.hmnet.units import dense_unit, depthwise_unit, pointwise_unit

FusionKind = Literal["lmrf", "separable", "plain"]


def downsampling(inputs: int, outputs: int, halvings: int, kind: FusionKind) -> nn.Sequential:
    if kind == "plain":
        earlier = [dense_unit(inputs, inputs, stride=2, relu=True) for _ in range(halvings - 1)]
        return nn.Sequential(*earlier, dense_unit(inputs, outputs, stride=2))
    return nn.Sequential(
        *(depthwise_unit(inputs, stride=2) for _ in range(halvings)), pointwise_unit(inputs, outputs)
    )


class Upsampling(nn.Module):
    """Nearest upsampling and a 1x1x1 unit, which commute, so the unit runs on the small grid.

    In LMRF the unit makes half of the channels, and a depthwise 3^3 derives the others from them.
    """

    def __init__(self, inputs: int, outputs: int, factor: int, kind: FusionKind) -> None:
        super().__init__()
        self.factor = factor
        is_light = kind == "lmrf"
        self.primary = pointwise_unit(inputs, outputs // 2 if is_light else outputs, relu=is_light)
        self.ghost = depthwise_unit(outputs // 2) if is_light else None

    def forward(self, x: Tensor) -> list[Tensor] | list[ops.Repeated]:
        """The parts of the result's channels. All paths to one branch are added up before those are joined."""
        x = self.primary(x)
        if ops.keeps_repeats_out(x) and self.ghost is not None and not self.training:
            return [ops.Repeated(x, (self.factor,)), ops.layers_after_upsampling(x, self.factor, *self.ghost)]
        # Only the paths to the finest branch, at half of the patch's sides, are large.
        return ops.recomputed(self, lambda: self._enlarged(x), x, stride=2 * self.factor)

    def _enlarged(self, x: Tensor) -> list[Tensor]:
        x = ops.upsample_nearest(x, self.factor)
        return [x] if self.ghost is None else [x, self.ghost(x)]


class MultiResolutionFusion(nn.Module):
    """Every branch becomes the ReLU of the sum of all branches, brought to its size and width."""

    def __init__(self, widths: Sequence[int], kind: FusionKind) -> None:
        super().__init__()

        def path(source: int, target: int) -> nn.Module:
            if source < target:
                return downsampling(widths[source], widths[target], target - source, kind)
            if source > target:
                return Upsampling(widths[source], widths[target], 2 ** (source - target), kind)
            return nn.Identity()

        levels = range(len(widths))
        self.paths = nn.ModuleList(
            nn.ModuleList(path(source, target) for source in levels) for target in levels
        )

    def forward(self, branches: Sequence[Tensor]) -> list[Tensor]:
        fused = []
        for target, paths in enumerate(self.paths):
            terms = [path(x) for path, x in zip(paths.children(), branches, strict=True)]
            fused.append(ops.rectified_sum_(terms[target], terms[:target], terms[target + 1 :]))
        return fused
