"""A network of your own. Registering it gives it the template `tinynet` and the trainer `nnUNetTrainerTinyNet`.

nnunet-gmln crossval 501 --module examples/custom_network.py --contenders stock,tinynet --set width=24
"""

import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_gmln.architectures import register_network


def unit(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, stride, 1), nn.InstanceNorm3d(outputs, affine=True), nn.ReLU()
    )


@register_network
class TinyNet(nn.Module):
    """Maps [batch, channels, D, H, W] to logits of the same size. `width` is a setting."""

    def __init__(self, input_channels: int, num_classes: int, width: int = 16) -> None:
        super().__init__()
        self.fine = unit(input_channels, width)
        self.coarse = nn.Sequential(
            unit(width, 2 * width, 2), unit(2 * width, 2 * width), unit(2 * width, width)
        )
        self.seg_layers = nn.ModuleList([nn.Conv3d(width, num_classes, 1)])  # nnU-Net's name for the heads

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        return self.seg_layers[0](fine + F.interpolate(self.coarse(fine), fine.shape[2:], mode="trilinear"))
