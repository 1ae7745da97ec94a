"""Volumes of [B, D, H, W, C] that repeat their values, as after nearest upsampling, kept without the repeats."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_gmln.architectures.ops.channelwise import affine, sums
from nnunet_gmln.architectures.ops.forms import uses_cpu_kernels
from nnunet_gmln.architectures.ops.normalisation import lines_of
from nnunet_gmln.architectures.ops.resampling import upsample_nearest
from nnunet_gmln.architectures.ops.weight_cache import once_per_shapes

Counts = tuple[int, ...]


class Repeated(NamedTuple):
    """Along each axis, the values stand as many times as `counts` says, over and over."""

    values: Tensor
    counts: Counts


def keeps_repeats_out(x: Tensor) -> bool:
    """In half precision, `embedding_bag` rounds all ties away from zero."""
    return uses_cpu_kernels(x) and not torch.is_grad_enabled() and x.itemsize > 2


def layers_after_upsampling(x: Tensor, factor: int, conv: nn.Module, norm: nn.Module) -> Repeated:
    """A 3^3 convolution gives one value throughout the inside of an enlarged voxel, so three a side are enough."""
    counts = (1, factor - 2, 1) if factor > 2 else (1,) * factor
    y = conv(upsample_nearest(x, len(counts)))
    if max(counts) == 1 or not isinstance(norm, nn.GroupNorm):  # no other norm here looks at the volume
        return Repeated(norm(y), counts)
    weighted = y * _repeats(y.shape[1:], counts, y.dtype)
    moments = sums(weighted, y) / (prod(x.shape[1:4]) * factor**3)
    return Repeated(affine(y, *lines_of(moments, norm), reuses_x=True), counts)


def sum_of_repeated(terms: Sequence[Sequence[Repeated]]) -> Tensor:
    """Each term is the equal parts of its channels. One gather enlarges, joins and adds them all."""
    parts = [part for term in terms for part in term]
    table = torch.cat([part.values.flatten(0, 3) for part in parts])
    rows = _rows(tuple((part.values.shape[:4], part.counts) for part in parts), len(terms))
    return F.embedding_bag(rows.view(-1, len(terms)), table, mode="sum").view(*rows.shape[:4], -1)


def _sources(side: int, counts: Counts) -> Tensor:
    return torch.arange(side).repeat_interleave(torch.tensor(counts).repeat(side // len(counts)))


@partial(once_per_shapes, kept=32)
def _repeats(shape: Sequence[int], counts: Counts, dtype: torch.dtype) -> Tensor:
    d, h, w = (_sources(side, counts).bincount().to(dtype) for side in shape[:3])
    return (d[:, None, None] * h[:, None] * w)[..., None].expand(shape).contiguous()


@partial(once_per_shapes, kept=32)
def _rows(parts: Sequence[tuple[Sequence[int], Counts]], terms: int) -> Tensor:
    """[B, D, H, W, parts of a term, terms]: where each lies in the table."""
    rows, first = [], 0
    for shape, counts in parts:
        d, h, w = (_sources(side, counts) for side in shape[1:])
        own = torch.arange(first, first + prod(shape), dtype=torch.int32).view(*shape)
        rows.append(own[:, d][:, :, h][..., w])
        first += prod(shape)
    return torch.stack(rows, -1).unflatten(-1, (terms, -1)).mT.contiguous()
