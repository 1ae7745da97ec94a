"""The ReLU of a sum of many volumes of [B, D, H, W, C]."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from nnunet_gmln.architectures.ops.channelwise import add_
from nnunet_gmln.architectures.ops.forms import uses_cpu_kernels
from nnunet_gmln.architectures.ops.memory import new_like, slabs
from nnunet_gmln.architectures.ops.repetition import Repeated, sum_of_repeated


def rectified_sum_(kept: Tensor, whole: Sequence[Tensor], in_parts: Sequence[Sequence[Any]]) -> Tensor:
    """It may overwrite all terms but `kept`. Each of `in_parts` is the parts of its channels, perhaps `Repeated`."""
    if in_parts and isinstance(in_parts[0][0], Repeated):
        whole, in_parts = [sum_of_repeated(in_parts), *whole], []
    if not in_parts or not uses_cpu_kernels(kept) or torch.is_grad_enabled():
        return _sum_(kept, whole, in_parts).relu_()
    y = new_like(kept)
    for slab in slabs(kept):
        total = _sum_(kept[slab], [x[slab] for x in whole], [[x[slab] for x in parts] for parts in in_parts])
        torch.clamp_min(total, 0, out=y[slab])
    return y


def _sum_(kept: Tensor, whole: Sequence[Tensor], in_parts: Sequence[Sequence[Tensor]]) -> Tensor:
    add = torch.add if torch.is_grad_enabled() else add_  # a gradient may need the first part
    sums = [reduce(add, alike) for alike in zip(*in_parts, strict=True)]
    return reduce(add_, [*whole, *([torch.cat(sums, -1)] if sums else []), kept])
