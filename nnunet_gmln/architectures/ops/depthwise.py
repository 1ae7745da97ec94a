"""The 3^3 convolution of each channel by itself, on [B, D, H, W, C]."""

from math import gcd
from typing import Any

import torch
from torch import Tensor

from nnunet_gmln.architectures.ops.convolution import as_bias, conv, trips_onednn
from nnunet_gmln.architectures.ops.folding import merge_groups
from nnunet_gmln.architectures.ops.forms import form_for, uses_cpu_kernels
from nnunet_gmln.architectures.ops.layout import channels_first

# Both libraries are faster with a block-diagonal kernel in groups of this many channels.
_CUDNN_GROUP_WIDTH = 32
_ONEDNN_GROUP_WIDTH = 16


def depthwise_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: int = 1) -> Tensor:
    """`weight` is [C, 1, 3, 3, 3]."""
    form, channels = form_for(x), x.shape[-1]
    if form == "triton":
        from nnunet_gmln.architectures.ops.kernels.depthwise import Depthwise

        return Depthwise.apply(x.contiguous(), weight, bias, stride)
    if uses_cpu_kernels(x) and torch.is_grad_enabled() and not trips_onednn(x, weight):
        y = _OnCpu.apply(x.contiguous(), weight, stride)
        return y if bias is None else y + as_bias(bias, x.dtype)
    together = gcd(channels, _ONEDNN_GROUP_WIDTH if form == "cpu" else _CUDNN_GROUP_WIDTH)
    if form == "cpu" and not torch.is_grad_enabled():
        together = 1
    return conv(x, merge_groups(weight, channels, together), bias, stride=stride, groups=channels // together)


class _OnCpu(torch.autograd.Function):
    """oneDNN's own depthwise convolution is fast, but only forwards."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return conv(x, weight, stride=stride, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        channels, together = len(weight), gcd(len(weight), _ONEDNN_GROUP_WIDTH)
        gradient, kernel = gradient.contiguous(), merge_groups(weight, channels, together).to(x.dtype)
        of_x, of_kernel, _ = torch.ops.aten.convolution_backward(
            channels_first(gradient), channels_first(x), kernel, None, [ctx.stride] * 3, [1] * 3, [1] * 3,
            False, [0] * 3, channels // together, [ctx.stride > 1, True, False],
        )  # fmt: skip
        of_weight = (
            of_kernel.unflatten(0, (-1, together)).diagonal(0, 1, 2).movedim(-1, 1).reshape(weight.shape)
        )
        if ctx.stride > 1:
            return of_x.movedim(1, -1), of_weight, None
        return conv(gradient, weight.flip(2, 3, 4), groups=channels), of_weight, None
