"""Linear maps of the channels, the same at every voxel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_gmln.architectures.ops.convolution import as_bias, conv
from nnunet_gmln.architectures.ops.folding import identity
from nnunet_gmln.architectures.ops.forms import form_for, uses_onednn
from nnunet_gmln.architectures.ops.weight_cache import once_per_weights

_CHEAP_VALUES = 2**22  # a sample's. So few take little longer in single precision, where no weight is rounded


@once_per_weights
def _as_matrix(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.flatten(1).to(dtype)


@once_per_weights
def _for_each_phase(weight: Tensor, phases: int) -> Tensor:
    diagonal = identity(phases, weight.device, weight.dtype)[:, None, :, None]
    return (diagonal * weight.flatten(1)[:, None]).view(phases * len(weight), -1)


@once_per_weights
def _as_kernel(weight: Tensor) -> Tensor:
    return weight.flatten(1)[..., None, None, None]


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A 1x1x1 convolution or a linear layer on [B, D, H, ..., C]."""
    if uses_onednn(x):  # on AMD's processors it is twice as fast as the BLAS that PyTorch ships
        is_cheap = x[0, ..., 0].numel() * max(weight.shape) <= _CHEAP_VALUES
        y = conv((x.float() if is_cheap else x).flatten(3, -2), _as_kernel(weight), bias)
        return y.to(x.dtype).view(*x.shape[:-1], -1)
    if x.ndim == 6 and bias is None and form_for(x) != "cpu":  # a packed block fills the tensor cores
        return pointwise(x.flatten(-2), _for_each_phase(weight, x.shape[-2])).view(*x.shape[:-1], -1)
    return F.linear(x, _as_matrix(weight, x.dtype), as_bias(bias, x.dtype))


def chain(matrix: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel and bias of a convolution followed by the bias-free `pointwise` map `matrix`."""
    matrix = matrix.flatten(1)
    return torch.tensordot(matrix, weight, dims=1), matrix @ bias
