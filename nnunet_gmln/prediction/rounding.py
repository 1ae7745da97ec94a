"""Whether half precision could have changed a mask by more than is allowed."""

import torch
from torch import Tensor

_LARGEST_DICE_LOSS = 0.005


def is_too_close_to_call(logits: Tensor, dtype: torch.dtype, *, has_regions: bool) -> bool:
    """For logits [outputs, voxels] that were computed in `dtype`.

    Rounding moves a logit by about a quarter of a typical one's last digit, and neighbours the same way.
    So of the voxels that lie that close to a decision, half may change sides.
    """
    reach = torch.finfo(dtype).eps / 4 * logits.abs().mean()
    if has_regions:
        sizes, undecided = (logits > 0).sum(1), (logits.abs() < reach).sum(1)
    else:
        values, labels = logits.topk(2, 0)
        close = labels[:, values[0] - values[1] < reach].flatten()
        sizes, undecided = (voxels.bincount(minlength=len(logits)) for voxels in (labels[0], close))
    return bool((undecided / 2 > _LARGEST_DICE_LOSS * 2 * sizes).any())
