"""The 3^3 convolution of each channel by itself, on [B, D, H, W, C]."""

from math import gcd
from typing import Any

import torch
from torch import Tensor

from nnunet_gmln.architectures.ops.convolution import as_bias, conv, trips_onednn
from nnunet_gmln.architectures.ops.folding import merge_groups
from nnunet_gmln.architectures.ops.forms import form_for, precise_dtype, uses_cpu_kernels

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
    """oneDNN's own depthwise convolution is fast, but its gradients only in 2-D. So slices become samples."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return conv(x, weight, stride=stride, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), stride, dtype = ctx.saved_tensors, ctx.stride, precise_dtype(gradient)
        of_x = (
            conv(gradient, weight.flip(2, 3, 4), groups=len(weight)) if stride == 1 else torch.zeros_like(x)
        )
        of_weight = torch.zeros_like(weight)
        for tap in range(3):
            first = int(tap == 0)  # of the result's slices whose tap lies inside x
            read = slice(first * stride + tap - 1, None, stride)
            count = min(x[:, read].shape[1], gradient.shape[1] - first)
            if not count:
                continue
            of_slices, of_weight[:, :, tap], _ = torch.ops.aten.convolution_backward(
                *(t[:, :count].to(dtype).flatten(0, 1).permute(0, 3, 1, 2) for t in (gradient[:, first:], x[:, read])),
                weight[:, :, tap].to(dtype), None, [stride] * 2, [1] * 2, [1] * 2,
                False, [0] * 2, len(weight), [stride > 1, True, False],
            )  # fmt: skip
            if stride > 1:
                of_x[:, read][:, :count].add_(of_slices.permute(0, 2, 3, 1).unflatten(0, (-1, count)))
        return of_x, of_weight, None
