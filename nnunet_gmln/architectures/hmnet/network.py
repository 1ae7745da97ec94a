"""HMNet (table 1): a stem, four stages of parallel resolutions, and a last stage with a skip."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, get_args

from torch import Tensor, nn

from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.base import Decoder, FourSizes, SegmentationNetwork, check_sizes
from nnunet_gmln.architectures.hmnet.ablation_blocks import Bottleneck, DenseBlock, EachBranch, ShuffleBlock
from nnunet_gmln.architectures.hmnet.channel_weighting import ConditionalChannelWeighting
from nnunet_gmln.architectures.hmnet.fusion import FusionKind, MultiResolutionFusion, downsampling
from nnunet_gmln.architectures.hmnet.units import dense_unit
from nnunet_gmln.architectures.layers import BatchRenorm, GroupNorm, NarrowConv
from nnunet_gmln.architectures.registry import register_network
from nnunet_gmln.errors import InputError

BlockKind = Literal["lcc", "shuffle", "bottleneck", "dense"]

_WIDTH_MULTIPLE = 16  # half of a branch has a norm of 8 groups
_BRANCHES_PER_STAGE = (2, 3, 4, 4)
_BLOCKS: dict[BlockKind, Callable[[Sequence[int]], nn.Module]] = {
    "lcc": ConditionalChannelWeighting,
    "shuffle": partial(EachBranch, ShuffleBlock),
    "bottleneck": partial(EachBranch, Bottleneck),
    "dense": partial(EachBranch, DenseBlock, finest=3),  # the fourth's would more than double the weights
}


class Stage(nn.Module):
    """One stage of PMRNet: perhaps a new, coarser branch, then the blocks, then the fusion."""

    def __init__(
        self, widths: Sequence[int], *, grows: bool, block: BlockKind, blocks: int, fusion: FusionKind
    ) -> None:
        super().__init__()
        self.new_branch = downsampling(widths[-2], widths[-1], 1, fusion) if grows else None
        self.blocks = nn.Sequential(*(_BLOCKS[block](widths) for _ in range(blocks)))
        self.fusion = MultiResolutionFusion(widths, fusion)

    def forward(self, branches: list[Tensor]) -> list[Tensor]:
        if self.new_branch is not None:
            branches = [*branches, self.new_branch(branches[-1]).relu()]
        return self.fusion(self.blocks(branches))


class HMNetEncoder(nn.Module):
    """[B, D, H, W, C] -> the stem's full-resolution features, and the four branches."""

    def __init__(
        self,
        inputs: int,
        widths: FourSizes,
        *,
        block: BlockKind,
        depths: Sequence[int],
        fusion: FusionKind,
        stem_stride: int,
    ) -> None:
        super().__init__()
        width = widths[0]
        self.stem = dense_unit(inputs, width, relu=True, conv=NarrowConv)
        self.stem_halvings = nn.Sequential(
            *(dense_unit(width, width, stride=2, relu=True) for _ in range(stem_stride // 2))
        )
        self.stages = nn.Sequential(
            *(
                Stage(widths[:after], grows=after > before, block=block, blocks=blocks, fusion=fusion)
                for before, after, blocks in zip(
                    (1, *_BRANCHES_PER_STAGE), _BRANCHES_PER_STAGE, depths, strict=False
                )
            )
        )

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        stem = ops.recomputed(self.stem, lambda: self.stem(x), x)
        return stem, self.stages([self.stem_halvings(stem)])


class HMNetDecoder(Decoder):
    """The last stage. Its 480 -> 32 convolution is split by branch, and mixes channels before upsampling."""

    def __init__(self, classes: int, widths: FourSizes, *, skip: bool, stem_stride: int) -> None:
        super().__init__()
        self.widths, self.skip = list(widths), skip
        self.stem_stride = stem_stride
        self.merge = nn.Conv3d(sum(widths), widths[0], 3, padding=1, bias=False)
        self.norm = GroupNorm(widths[0], relu=True)
        self.auxiliary_widths = {stem_stride: widths[0], 2 * stem_stride: widths[1]}
        self.seg_layers = nn.ModuleList([NarrowConv(widths[0], classes, 3)])

    def forward(self, features: tuple[Tensor, list[Tensor]]) -> list[Tensor]:
        stem, branches = features
        kernels = self._kernels_by_branch()
        merged = ops.conv(branches[0], kernels[0])
        for level in range(1, len(branches)):
            merged = ops.add_(merged, ops.upsample_then_conv(branches[level], kernels[level], 2**level))
        merged = self.norm(merged)
        factor = self.stem_stride
        full = ops.add_upsampled_(stem, merged, factor) if self.skip else ops.upsample(merged, factor)
        return [self.seg_layers[0](full), *self.auxiliary_logits([merged, branches[1]])]

    @ops.once_per_weights
    def _kernels_by_branch(self) -> tuple[Tensor, ...]:
        return self.merge.weight.split(self.widths, 1)


@register_network
class HMNet(SegmentationNetwork):
    """The hierarchical multi-scale network; the settings are the ablations of its tables 6 to 8.

    Args:
        input_channels: Modalities.
        num_classes: Labels or regions.
        deep_supervision: Return a list with every head's logits.
        auxiliary_heads: Add heads at the sizes of the two finest branches.
        widths: Of the four branches, in multiples of 16.
        block: "lcc", ShuffleNet V2's "shuffle", HRNet's "bottleneck", or "dense", which is not in the paper.
        blocks_per_stage: Blocks before each fusion: one number, or one for each of the four stages.
        fusion: "lmrf"; HRNet's "plain"; or "separable", which is plain upwards and LMRF downwards.
        skip: Add the stem's full-resolution features before the last convolution.
        stem_stride: 2 or 4; the finest branch of a 128^3 patch is then 64^3 or 32^3.
        renorm: Batch renormalisation in place of each GroupNorm outside the blocks. This is not in the paper.
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        *,
        deep_supervision: bool = False,
        auxiliary_heads: bool = False,
        widths: FourSizes = (32, 64, 128, 256),
        block: BlockKind = "lcc",
        blocks_per_stage: int | FourSizes = 1,
        fusion: FusionKind = "lmrf",
        skip: bool = True,
        stem_stride: Literal[2, 4] = 2,
        renorm: bool = False,
    ) -> None:
        for name, value, choices in (
            ("block", block, get_args(BlockKind)),
            ("fusion", fusion, get_args(FusionKind)),
            ("stem_stride", stem_stride, (2, 4)),
        ):
            if value not in choices:
                raise InputError(f"HMNet's {name} must be one of {choices}, not {value!r}.")
        depths = [blocks_per_stage] * 4 if isinstance(blocks_per_stage, int) else blocks_per_stage
        multiple = 2 * _WIDTH_MULTIPLE if block == "bottleneck" else _WIDTH_MULTIPLE
        check_sizes("HMNet", widths, multiple, depths, "blocks_per_stage")
        super().__init__(
            HMNetEncoder(
                input_channels, widths, block=block, depths=depths, fusion=fusion, stem_stride=stem_stride
            ),
            HMNetDecoder(num_classes, widths, skip=skip, stem_stride=stem_stride),
            input_channels=input_channels,
            size_multiple=8 * stem_stride,
            auxiliary_heads=auxiliary_heads,
            deep_supervision=deep_supervision,
        )
        self.keys_to_in_proj = ("encoder.stem.0",)
        if renorm:
            _use_renorm(self)


def _use_renorm(parent: nn.Module) -> None:
    """A GroupNorm stretches a patch without tumour until something in it looks like one."""
    for name, layer in parent.named_children():
        if isinstance(layer, GroupNorm):
            setattr(parent, name, BatchRenorm(layer.num_channels, relu=layer.relu))
        elif not (isinstance(parent, Stage) and layer is parent.blocks):
            _use_renorm(layer)
