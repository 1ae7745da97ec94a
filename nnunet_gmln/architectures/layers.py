"""PyTorch's layers, with their parameters and initialisation, applied to [B, D, H, W, C]."""

import torch
from torch import Tensor, nn

from nnunet_gmln.architectures import ops


class Pointwise(nn.Linear):
    """A 1x1x1 convolution."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.pointwise(x, self.weight, self.bias)


class Conv(nn.Conv3d):
    """A dense convolution, zero-padded by half its kernel unless told otherwise."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        padding: int | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__(inputs, outputs, size, stride, size // 2 if padding is None else padding, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv(x, self.weight, self.bias, stride=self.stride, padding=int(self.padding[0]))


class NarrowConv(Conv):
    """A `Conv` of few channels at full resolution."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.narrow_conv(x, self.weight, self.bias, stride=self.stride[0])


class DepthwiseConv(nn.Conv3d):
    def __init__(self, channels: int, *, stride: int = 1, bias: bool = True) -> None:
        super().__init__(channels, channels, 3, stride, 1, groups=channels, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return ops.depthwise_conv(x, self.weight, self.bias, stride=self.stride[0])


class GroupNorm(nn.GroupNorm):
    """GroupNorm of 8 groups and, if asked, the ReLU after it. Without gradients it may overwrite its input."""

    def __init__(self, channels: int, *, relu: bool = False) -> None:
        super().__init__(8, channels)
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        return ops.group_norm_(x, self.weight, self.bias, self.num_groups, self.eps, relu=self.relu)


class BatchRenorm(nn.Module):
    """Normalises by running statistics, in training too, so a patch's result does not depend on what else it shows."""

    moments: Tensor
    steps: Tensor

    def __init__(self, channels: int, *, relu: bool = False, eps: float = 1e-5) -> None:
        super().__init__()
        self.relu, self.eps = relu, eps
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.register_buffer("moments", torch.stack([torch.zeros(channels), torch.ones(channels)]))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return ops.norm_by_moments_(x, self.weight, self.bias, self.moments, self.eps, relu=self.relu)
        momentum = self.steps.add_(1).rsqrt().clamp(min=0.1)  # at first, the statistics change quickly
        return ops.batch_renorm(x, self.weight, self.bias, self.moments, momentum, self.eps, relu=self.relu)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self)
