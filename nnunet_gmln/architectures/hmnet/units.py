"""HMNet's smallest parts: a bias-free convolution, GroupNorm and, if asked, ReLU."""

from torch import nn

from nnunet_gmln.architectures.layers import Conv, DepthwiseConv, GroupNorm, Pointwise


def pointwise_unit(inputs: int, outputs: int, *, relu: bool = False) -> nn.Sequential:
    return nn.Sequential(Pointwise(inputs, outputs, bias=False), GroupNorm(outputs, relu=relu))


def depthwise_unit(channels: int, *, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(DepthwiseConv(channels, stride=stride, bias=False), GroupNorm(channels))


def dense_unit(
    inputs: int, outputs: int, *, stride: int = 1, relu: bool = False, conv: type[Conv] = Conv
) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, 3, stride=stride, bias=False), GroupNorm(outputs, relu=relu))
