"""Initial weights that spare a run its first few hundred steps."""

import re

import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import nn

_FOREGROUND_LOGIT = -4.0  # 2%


@torch.no_grad()
def tune_initial_weights(network: nn.Module, labels: LabelManager) -> None:
    """Tumour is rare. From even odds, the first steps would bend every layer just to learn that."""
    if own := getattr(network, "tune_initial_weights", None):
        own()
    for name, bias in network.named_parameters():
        if re.search(r"seg_layers\.\d+\.bias$", name) and len(bias) == labels.num_segmentation_heads:
            bias.fill_(_FOREGROUND_LOGIT)
            if not labels.has_regions:
                bias[0] = 0  # the background's, under a softmax
