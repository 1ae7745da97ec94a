"""What both networks share: sizes, precision, layout, and fast repeated inference."""

from collections.abc import Sequence
from contextlib import nullcontext
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from dynamic_network_architectures.architectures.abstract_arch import AbstractDynamicNetworkArchitectures
from torch import Tensor, nn

from nnunet_gmln.architectures import ops
from nnunet_gmln.architectures.cost import count_cost
from nnunet_gmln.architectures.layers import Pointwise
from nnunet_gmln.architectures.ops.weight_cache import WeightCache
from nnunet_gmln.errors import InputError

FourSizes = tuple[int, int, int, int]

_WIDEST, _DEEPEST = 4096, 64


def check_sizes(
    network: str, widths: Sequence[int], multiple: int, depths: Sequence[int], depths_name: str
) -> None:
    if len(widths) != 4 or not all(0 < width <= _WIDEST and width % multiple == 0 for width in widths):
        raise InputError(
            f"{network}'s widths must be four multiples of {multiple} up to {_WIDEST}, not {widths}."
        )
    if len(depths) != 4 or not all(1 <= depth <= _DEEPEST for depth in depths):
        raise InputError(
            f"{network}'s {depths_name} must be at least 1 and at most {_DEEPEST} for four stages, not {depths}."
        )


def with_infinity_for_nan(logits: Tensor) -> Tensor:
    """nnU-Net's predictor stops at an infinite logit, but takes NaN for background."""
    return logits.nan_to_num(nan=inf, posinf=inf, neginf=inf)


class Decoder(nn.Module):
    """Turns the encoder's features into logits [B, D, H, W, classes], one tensor a head, finest first.

    `seg_layers[i]` predicts at 1 / `output_strides[i]` of the input's size. All but the first are
    auxiliary, and run only while `deep_supervision` is set. A decoder without them passes over their weights
    in a checkpoint, since only training needs them.
    """

    seg_layers: nn.ModuleList
    auxiliary_widths: dict[int, int]  # by stride, of the features that `auxiliary_logits` is given
    output_strides: tuple[int, ...] = (1,)
    deep_supervision: bool = False

    def add_auxiliary_heads(self) -> None:
        weight = self.seg_layers.get_parameter("0.weight")
        self.seg_layers.extend(
            Pointwise(width, len(weight), device=weight.device, dtype=weight.dtype)
            for width in self.auxiliary_widths.values()
        )
        self.output_strides = (1, *self.auxiliary_widths)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for head in range(len(self.seg_layers), 1 + len(self.auxiliary_widths)):
            for name in ("weight", "bias"):
                state_dict.pop(f"{prefix}seg_layers.{head}.{name}", None)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def auxiliary_logits(self, features: Sequence[Tensor]) -> list[Tensor]:
        if not self.deep_supervision:
            return []
        return [head(x) for head, x in zip(list(self.seg_layers)[1:], features, strict=False)]


class SegmentationNetwork(AbstractDynamicNetworkArchitectures):
    """Maps [B, channels, D, H, W] of any size to logits [B, classes, D, H, W].

    With `decoder.deep_supervision` set it returns a list, one entry for each of `decoder.output_strides`.
    """

    def __init__(
        self,
        encoder: nn.Module,
        decoder: Decoder,
        *,
        input_channels: int,
        size_multiple: int,
        auxiliary_heads: bool,
        deep_supervision: bool,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.decoder.deep_supervision = deep_supervision
        if auxiliary_heads:
            decoder.add_auxiliary_heads()
        self.input_channels = input_channels
        self.size_multiple = size_multiple
        self.key_to_encoder = "encoder.stages"
        self.key_to_stem = "encoder.stem"
        self._weight_cache = WeightCache()

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        if x.ndim != 5 or x.shape[1] != self.input_channels:
            raise InputError(f"Expected [batch, {self.input_channels}, D, H, W], but got {list(x.shape)}.")
        device = x.device.type
        mixed_precision = device != "meta" and torch.is_autocast_enabled(device)
        if mixed_precision:
            x = x.to(torch.get_autocast_dtype(device))
        # Autocast would round the kernels before they are merged.
        with torch.autocast(device, enabled=False) if mixed_precision else nullcontext():
            logits = self._logits(x) if torch.compiler.is_compiling() else self._eager_logits(x)
        return logits if self.decoder.deep_supervision else logits[0]

    def _logits(self, x: Tensor) -> list[Tensor]:
        size = x.shape[2:]
        padding = [amount for side in reversed(size) for amount in (0, -side % self.size_multiple)]
        heads = self.decoder(self.encoder(ops.channels_last(F.pad(x, padding) if any(padding) else x)))
        logits = []
        for head, stride in zip(heads, self.decoder.output_strides, strict=False):
            depth, height, width = (
                max(1, round(side / stride)) for side in size
            )  # as nnU-Net sizes its targets
            logits.append(ops.channels_first(head[:, :depth, :height, :width]).contiguous())
        return logits

    def _eager_logits(self, x: Tensor) -> list[Tensor]:
        if self.training or not torch.is_inference_mode_enabled() or torch.jit.is_tracing():
            return self._logits(x)
        # A CUDA graph must merge the kernels itself, to follow weights that are loaded later.
        is_recorded = x.is_cuda and torch.cuda.is_current_stream_capturing()
        with nullcontext() if is_recorded or x.is_meta else self._weight_cache.following(self):
            logits = self._logits(x)
        return [with_infinity_for_nan(head) for head in logits]

    def compute_conv_feature_map_size(self, input_size: Sequence[int]) -> int:
        """The values that convolutions and matrix products write for one sample."""
        return count_cost(self, (self.input_channels, *input_size)).feature_values

    @staticmethod
    def initialize(module: nn.Module) -> None:
        """PyTorch's default initialisation."""
        reset = getattr(module, "reset_parameters", None)
        if reset is not None:
            reset()
