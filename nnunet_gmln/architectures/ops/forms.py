"""Which of an op's equivalent forms runs, and in which precision."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

from nnunet_gmln import acceleration

Form = Literal["cpu", "gpu", "triton"]

_forced_form: Form | None = None


def _load_kernels() -> None:
    import_module("nnunet_gmln.architectures.ops.kernels")


def _cuda_form() -> Form:
    if not acceleration.is_enabled("triton"):
        return "gpu"
    if find_spec("triton") is None:
        warnings.warn("Triton is not installed, so PyTorch's slower kernels run.", stacklevel=1)
        return "gpu"
    _load_kernels()
    return "triton"


_CUDA_FORM = _cuda_form()


def form_for(x: Tensor) -> Form:
    """The "gpu" forms spend arithmetic to get shapes that cuDNN likes; the "cpu" forms save it."""
    if _forced_form is not None:
        return _forced_form
    return _CUDA_FORM if x.is_cuda else "cpu"


@contextmanager
def forced_form(form: Form) -> Iterator[None]:
    """Runs one device's forms on another, to check or time them."""
    global _forced_form
    if form == "triton":
        _load_kernels()
    previous, _forced_form = _forced_form, form
    try:
        yield
    finally:
        _forced_form = previous


def precise_dtype(x: Tensor) -> torch.dtype:
    """The type for statistics of `x`: at least single precision."""
    return torch.promote_types(x.dtype, torch.float32)
