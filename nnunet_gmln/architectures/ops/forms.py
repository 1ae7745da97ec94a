"""Which of an op's equivalent forms runs, and in which precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Literal

import torch
from torch import Tensor

Form = Literal["cpu", "gpu", "triton"]

VECTOR_WIDTH = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # in single precision

_forced_form: Form | None = None


def form_for(x: Tensor) -> Form:
    """The "gpu" forms spend arithmetic to get shapes that cuDNN likes; the "cpu" forms save it.

    "triton" is "gpu" with our own kernels.
    """
    return _forced_form or ("gpu" if x.is_cuda else "cpu")


@contextmanager
def forced_form(form: Form | None) -> Iterator[None]:
    """Runs this form on any device. None changes nothing."""
    global _forced_form
    if form == "triton":
        import_module("nnunet_gmln.architectures.ops.kernels")
    previous, _forced_form = _forced_form, form or _forced_form
    try:
        yield
    finally:
        _forced_form = previous


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def fuses_by_hand(x: Tensor) -> bool:
    """Whether our kernels do the elementwise passes. The compiler fuses those with their neighbours too."""
    return form_for(x) == "triton" and not is_traced()


def uses_cpu_kernels(x: Tensor) -> bool:
    """Whether to call ATen's fastest CPU kernel for a job, which would mean nothing to a compiler or to ONNX."""
    return x.is_cpu and form_for(x) == "cpu" and not is_traced()


def uses_onednn(x: Tensor) -> bool:
    """Whether to call oneDNN directly. For one sample, PyTorch often picks a kernel that is several times slower."""
    if not uses_cpu_kernels(x) or torch.is_grad_enabled() or not torch.backends.mkldnn.is_available():
        return False
    return x.dtype == torch.float32 or (
        x.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def precise_dtype(x: Tensor) -> torch.dtype:
    """The type for statistics of `x`: at least single precision."""
    return torch.promote_types(x.dtype, torch.float32)
