"""GMLN-BTS: modality encoders, their graph, a Transformer, and refined upsampling."""

import torch
from torch import Tensor, nn

from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.base import Decoder, FourSizes, SegmentationNetwork, check_sizes
from nnunet_gmln.architectures.gmln.graph_interaction import ModalityStem
from nnunet_gmln.architectures.gmln.initial_weights import keep_fine_detail
from nnunet_gmln.architectures.gmln.modality_encoder import MODALITY_CHANNELS
from nnunet_gmln.architectures.gmln.transformer import HEAD_WIDTH, TransformerStage
from nnunet_gmln.architectures.gmln.upsampling import RefinedUpsampling
from nnunet_gmln.architectures.layers import GroupNorm, Pointwise
from nnunet_gmln.architectures.registry import register_network

_PROJECTED_WIDTH = 128
_FUSED_WIDTH = 48
_UPSAMPLED_WIDTH = 16


class GMLNEncoder(nn.Module):
    """[B, D, H, W, M] -> features at 1/4, 1/8, 1/16 and 1/32 of the size. With `skip`, the stem's come first."""

    def __init__(
        self,
        modalities: int,
        widths: FourSizes,
        depths: FourSizes,
        *,
        modality_encoders: bool,
        graph_interaction: bool,
        skip: bool,
    ) -> None:
        super().__init__()
        self.skip = skip
        self.stem: nn.Module = nn.Identity()
        self.stem_width = modalities
        if modality_encoders or graph_interaction:
            self.stem = ModalityStem(
                modalities, modality_encoders=modality_encoders, graph_interaction=graph_interaction
            )
            self.stem_width = MODALITY_CHANNELS
        self.stages = nn.ModuleList(
            TransformerStage(index, *sizes)
            for index, sizes in enumerate(zip((self.stem_width, *widths), widths, depths, strict=False))
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.stem(x)
        skipped = [x] if self.skip else []
        return skipped + [x := ops.call_with_joint_cast(stage, x) for stage in self.stages]


class GMLNDecoder(Decoder):
    """Projects the stages, fuses them at 1/4 of the size, and upsamples twice.

    With a `skip_width`, a 3^3 convolution of the stem's features is added before the head, and runs as one with it.
    """

    def __init__(
        self, classes: int, widths: FourSizes, *, refined_upsampling: bool, skip_width: int | None
    ) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, _PROJECTED_WIDTH) for width in widths)
        self.fusion = nn.Linear(len(widths) * _PROJECTED_WIDTH, _FUSED_WIDTH, bias=False)
        self.norm = GroupNorm(_FUSED_WIDTH, relu=True)
        self.upsamplings = nn.ModuleList()
        width, self.auxiliary_widths = _FUSED_WIDTH, {4: _FUSED_WIDTH}
        if refined_upsampling:
            self.upsamplings.extend(
                RefinedUpsampling(w, _UPSAMPLED_WIDTH) for w in (_FUSED_WIDTH, _UPSAMPLED_WIDTH)
            )
            width, self.auxiliary_widths = _UPSAMPLED_WIDTH, {2: _UPSAMPLED_WIDTH, 4: _FUSED_WIDTH}
        self.seg_layers = nn.ModuleList([Pointwise(width, classes)])
        self.skip = nn.Conv3d(skip_width, width, 3, padding=1, bias=False) if skip_width else None

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        logits, *auxiliary = self._upsampled(self.norm(self._fuse(features[-len(self.projections) :])))
        if self.skip is not None:
            logits = logits + ops.narrow_conv(features[0], self._skip_through_head())
        return [logits, *auxiliary]

    @ops.once_per_weights
    def _skip_through_head(self) -> Tensor:
        return torch.tensordot(
            self.get_parameter("seg_layers.0.weight"), self.get_parameter("skip.weight"), 1
        )

    def _upsampled(self, quarter: Tensor) -> list[Tensor]:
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
        skip: Lead the stem's full-resolution features to the head. This is not in the paper.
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
        skip: bool = False,
    ) -> None:
        check_sizes("GMLN", widths, HEAD_WIDTH, depths, "depths")
        encoder = GMLNEncoder(
            input_channels,
            widths,
            depths,
            modality_encoders=modality_encoders,
            graph_interaction=graph_interaction,
            skip=skip,
        )
        skip_width = encoder.stem_width if skip else None
        super().__init__(
            encoder,
            GMLNDecoder(num_classes, widths, refined_upsampling=refined_upsampling, skip_width=skip_width),
            input_channels=input_channels,
            size_multiple=16,  # for the keys' reduction; the last stage rounds up and is cropped
            auxiliary_heads=auxiliary_heads,
            deep_supervision=deep_supervision,
        )
        # With a stem, each modality has layers of its own, and no single projection takes the input.
        has_stem = modality_encoders or graph_interaction
        self.keys_to_in_proj = () if has_stem else ("encoder.stages.0.embedding", *["decoder.skip"] * skip)

    @torch.no_grad()
    def tune_initial_weights(self) -> None:
        keep_fine_detail(self)

    def expect_absent_channels(self) -> None:
        """From now on, the graph leaves a channel that is zero throughout out of its softmax."""
        if isinstance(self.encoder.stem, ModalityStem):
            self.encoder.stem.expects_absent_channels = True
