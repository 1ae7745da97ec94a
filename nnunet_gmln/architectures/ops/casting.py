"""Casts many small parameters in one launch."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from nnunet_gmln.architectures.ops.forms import is_traced


def call_with_joint_cast(module: nn.Module, x: Tensor) -> Tensor:
    """module(x), for a module that would cast each of its matrices and vectors to the type of x.

    On a GPU, that is two launches a parameter in each step. A prediction keeps its casts, and a compiler fuses them.
    """
    if x.is_cpu or x.dtype.itemsize > 2 or is_traced() or not torch.is_grad_enabled():
        return module(x)
    return functional_call(module, jointly_cast(module, x.dtype), x)


def jointly_cast(module: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    small = {name: parameter for name, parameter in module.named_parameters() if parameter.ndim <= 2}
    flat = torch.cat([parameter.flatten() for parameter in small.values()]).to(dtype)
    parts = flat.split([parameter.numel() for parameter in small.values()])
    return {name: part.view(small[name].shape) for name, part in zip(small, parts, strict=True)}
