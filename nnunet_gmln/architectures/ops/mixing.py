"""Linear maps of the channels, the same at every voxel."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_gmln.architectures.ops.convolution import as_bias
from nnunet_gmln.architectures.ops.forms import form_for
from nnunet_gmln.architectures.ops.weight_cache import once_per_weights

_RUN = 8  # voxels of a single channel taken together, to fill a CPU's vector registers


@once_per_weights
def _as_matrix(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.flatten(1).to(dtype)


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A 1x1x1 convolution or a linear layer on [..., C]."""
    matrix, bias = _as_matrix(weight, x.dtype), as_bias(bias, x.dtype)
    if matrix.shape[1] == 1 and bias is not None and form_for(x) == "cpu" and x.shape[-2] % _RUN == 0:
        wide = F.linear(x.reshape(-1, _RUN), _for_a_run(matrix), as_bias(bias, x.dtype, _RUN))
        return wide.view(*x.shape[:-1], -1)
    return F.linear(x, matrix, bias)


@once_per_weights
def _for_a_run(matrix: Tensor) -> Tensor:
    return torch.block_diag(*[matrix] * _RUN)


def mix_per_sample(volumes: Iterable[Tensor], matrix: Tensor, bias: Tensor) -> Tensor:
    """`pointwise` on the concatenated volumes, with a matrix [B, out, in] and a bias [B, out] per sample.

    The volumes are equally wide. A CPU takes them one at a time, so they need not exist together.
    """
    volumes = iter(volumes)
    first = next(volumes)
    matrix, bias = matrix.mT.to(first.dtype), bias.to(first.dtype)
    form = form_for(first)
    if form == "triton":
        return torch.ops.nnunet_gmln.mix_per_sample([first, *volumes], matrix, bias)
    if form == "gpu":
        # A product per slice: the matrix's gradient is otherwise one long sum that occupies few cores.
        mixed = torch.cat([first, *volumes], -1).flatten(2, 3) @ matrix[:, None] + bias[:, None, None]
    else:
        first_rows, *other_rows = matrix.split(first.shape[-1], 1)
        mixed = torch.baddbmm(bias[:, None], first.flatten(1, 3), first_rows)
        for rows in other_rows:
            mixed.baddbmm_(next(volumes).flatten(1, 3), rows)
    return mixed.view(*first.shape[:-1], -1)


def chain(matrix: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel and bias of a convolution followed by the bias-free `pointwise` map `matrix`."""
    matrix = matrix.flatten(1)
    return torch.tensordot(matrix, weight, dims=1), matrix @ bias
