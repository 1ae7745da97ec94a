"""GMLN-BTS: modality encoders, their graph, a Transformer, and refined upsampling."""

import torch
from torch import Tensor, nn

from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.base import Decoder, FourSizes, SegmentationNetwork, check_sizes
from nnunet_gmln.architectures.gmln.graph_interaction import ModalityStem
from nnunet_gmln.architectures.gmln.modality_encoder import MODALITY_CHANNELS
from nnunet_gmln.architectures.gmln.transformer import HEAD_WIDTH, TransformerStage
from nnunet_gmln.architectures.gmln.upsampling import RefinedUpsampling
from nnunet_gmln.architectures.layers import GroupNorm, Pointwise
from nnunet_gmln.architectures.registry import register_network

_PROJECTED_WIDTH = 128
_FUSED_WIDTH = 48
_UPSAMPLED_WIDTH = 16


class GMLNEncoder(nn.Module):
    """[B, D, H, W, M] -> features at 1/4, 1/8, 1/16 and 1/32 of the size."""

    def __init__(
        self,
        modalities: int,
        widths: FourSizes,
        depths: FourSizes,
        *,
        modality_encoders: bool,
        graph_interaction: bool,
    ) -> None:
        super().__init__()
        self.stem: nn.Module = nn.Identity()
        width = modalities
        if modality_encoders or graph_interaction:
            self.stem = ModalityStem(
                modalities, modality_encoders=modality_encoders, graph_interaction=graph_interaction
            )
            width = MODALITY_CHANNELS
        self.stages = nn.ModuleList(
            TransformerStage(index, *sizes)
            for index, sizes in enumerate(zip((width, *widths), widths, depths, strict=False))
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.stem(x)
        return [x := stage(x) for stage in self.stages]


class GMLNDecoder(Decoder):
    """Projects the stages, fuses them at 1/4 of the size, and upsamples twice."""

    def __init__(
        self, classes: int, widths: FourSizes, *, refined_upsampling: bool, auxiliary_heads: bool
    ) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, _PROJECTED_WIDTH) for width in widths)
        self.fusion = nn.Linear(len(widths) * _PROJECTED_WIDTH, _FUSED_WIDTH, bias=False)
        self.norm = GroupNorm(_FUSED_WIDTH, relu=True)
        self.upsamplings = nn.ModuleList()
        heads = {1: _FUSED_WIDTH, 4: _FUSED_WIDTH}
        if refined_upsampling:
            self.upsamplings.extend(
                RefinedUpsampling(w, _UPSAMPLED_WIDTH) for w in (_FUSED_WIDTH, _UPSAMPLED_WIDTH)
            )
            heads = {1: _UPSAMPLED_WIDTH, 2: _UPSAMPLED_WIDTH, 4: _FUSED_WIDTH}
        self.output_strides = tuple(heads) if auxiliary_heads else (1,)
        self.seg_layers = nn.ModuleList(Pointwise(heads[stride], classes) for stride in self.output_strides)

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        quarter = self.norm(self._fuse(stages))
        if not self.upsamplings:
            return [ops.upsample(self.seg_layers[0](quarter), 4), *self.auxiliary_logits([quarter])]
        half = self.upsamplings[0](quarter)
        return [self.upsamplings[1](half, self.seg_layers[0]), *self.auxiliary_logits([half, quarter])]

    def _fuse(self, stages: list[Tensor]) -> Tensor:
        fused, *coarser = (ops.pointwise(x, *self._fused_projection(index)) for index, x in enumerate(stages))
        for level, x in enumerate(coarser, start=1):
            fused = fused + ops.upsample(x, 2**level, fused.shape[1:4])
        return fused

    @ops.once_per_weights
    def _fused_projection(self, stage: int) -> tuple[Tensor, Tensor]:
        """Resizing commutes with both 1x1x1 convolutions, so they run as one, before it."""
        projection = self.projections[stage]
        assert isinstance(projection, nn.Linear)
        return ops.chain(
            torch.split(self.fusion.weight, _PROJECTED_WIDTH, 1)[stage], projection.weight, projection.bias
        )


@register_network
class GMLN(SegmentationNetwork):
    """The graph-based multi-modal lightweight network; the switches are the columns of its table 2.

    Args:
        input_channels: Modalities. Each gets an encoder and a node in the graph.
        num_classes: Labels or regions.
        deep_supervision: Return a list with every head's logits.
        auxiliary_heads: Add heads at 1/2 and 1/4 of the size.
        widths: Of the Transformer's stages, in multiples of 32. Each 32 channels are one head of the attention.
        depths: The blocks of each stage.
        modality_encoders: M2AE; else one 1x1x1 convolution a modality.
        graph_interaction: G2MCIM. Without it and M2AE, the Transformer reads the stacked channels.
        refined_upsampling: VRUM; else trilinear upsampling.
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        *,
        deep_supervision: bool = False,
        auxiliary_heads: bool = False,
        widths: FourSizes = (32, 64, 160, 256),
        depths: FourSizes = (2, 2, 2, 2),
        modality_encoders: bool = True,
        graph_interaction: bool = True,
        refined_upsampling: bool = True,
    ) -> None:
        check_sizes("GMLN", widths, HEAD_WIDTH, depths, "depths")
        super().__init__(
            GMLNEncoder(
                input_channels,
                widths,
                depths,
                modality_encoders=modality_encoders,
                graph_interaction=graph_interaction,
            ),
            GMLNDecoder(
                num_classes, widths, refined_upsampling=refined_upsampling, auxiliary_heads=auxiliary_heads
            ),
            input_channels=input_channels,
            size_multiple=16,  # for the keys' reduction; the last stage rounds up and is cropped
            deep_supervision=deep_supervision,
        )
        # With a stem, each modality has layers of its own, and no single projection takes the input.
        has_stem = modality_encoders or graph_interaction
        self.keys_to_in_proj = () if has_stem else ("encoder.stages.0.embedding",)

    def expect_absent_channels(self) -> None:
        """From now on, the graph leaves a channel that is zero throughout out of its softmax."""
        if isinstance(self.encoder.stem, ModalityStem):
            self.encoder.stem.expects_absent_channels = True
