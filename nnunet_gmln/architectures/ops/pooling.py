"""Average pooling on [B, D, H, W, C]."""

import torch.nn.functional as F
from torch import Tensor

from nnunet_gmln.architectures.ops.forms import precise_dtype


def local_average(x: Tensor) -> Tensor:
    """The zero-padded 3^3 mean, summed axis by axis."""
    total = F.pad(x.to(precise_dtype(x)), (0, 0, 1, 1, 1, 1, 1, 1))
    for axis in (1, 2, 3):
        before, centre, after = (total.narrow(axis, start, x.shape[axis]) for start in range(3))
        total = before + centre + after
    return (total / 27).to(x.dtype)
