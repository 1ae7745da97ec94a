"""A path is one way to run a network. All paths compute the same function, up to rounding."""

import os
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from nnunet_gmln.architectures import ops
from nnunet_gmln.errors import InputError
from nnunet_gmln.runtime.hardware import has_bf16

VARIABLE = "NNUNET_GMLN_ACCELERATE"

_PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FORMS: dict[str, ops.Form] = {"lean": "cpu", "triton": "triton"}
WORDS = (*_PRECISIONS, *_FORMS, "compile", "graphs")
GPU_WORDS = frozenset({*_FORMS, "graphs"})


@dataclass(frozen=True)
class RunPath:
    precision: str = "fp32"
    form: str | None = None  # None is the device's own
    compile: bool = False
    graphs: bool = False

    @property
    def words(self) -> list[str]:
        chosen = (self.precision, self.form, self.compile and "compile", self.graphs and "graphs")
        return [word for word in chosen if word]

    def __str__(self) -> str:
        return ",".join(self.words)

    def with_words(self, words: Iterable[str]) -> "RunPath":
        changes: dict[str, Any] = {}
        for word in words:
            if word in _PRECISIONS or word in _FORMS:
                changes["precision" if word in _PRECISIONS else "form"] = word
            else:
                changes[word] = True
        return replace(self, **changes)

    def without(self, words: Collection[str]) -> "RunPath":
        return RunPath().with_words(word for word in self.words if word not in words)

    @property
    def dtype(self) -> torch.dtype:
        return _PRECISIONS[self.precision]

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        """Also switches off an autocast around it."""
        if self.precision == "fp32":
            return torch.autocast(device.type, enabled=False)
        return torch.autocast(device.type, self.dtype, cache_enabled=False)

    def in_form(self) -> AbstractContextManager[None]:
        return ops.forced_form(_FORMS[self.form] if self.form else None)


SINGLE = RunPath()


def plain_path(device: torch.device, *, trains: bool) -> RunPath:
    """What runs without a trial: PyTorch's own kernels, and mixed precision on a GPU only, as in nnU-Net.

    Training needs bf16's range, and a mask gains from fp16's digits.
    """
    if device.type != "cuda":
        return SINGLE
    return RunPath("bf16" if trains and has_bf16(device) else "fp16")


def requested_words() -> list[str] | None:
    """What NNUNET_GMLN_ACCELERATE adds to the plain path; None if the choice is left to a trial."""
    return parse_words(os.environ[VARIABLE], VARIABLE) if os.environ.get(VARIABLE, "").strip() else None


def parse_words(text: str, source: str) -> list[str]:
    shorthands = {"none": [], "all": ["triton", "compile", "graphs"]}
    names = text.lower().replace(",", " ").split()
    words = [word for name in names for word in shorthands.get(name, [name])]
    for word in set(words) - set(WORDS):
        raise InputError(f"{source} names {word!r}. Use 'none', 'all' or any of: {', '.join(WORDS)}.")
    for rivals in (_PRECISIONS, _FORMS):
        if len(named := rivals.keys() & words) > 1:
            raise InputError(f"{source} can name only one of {' and '.join(sorted(named))}.")
    return words
