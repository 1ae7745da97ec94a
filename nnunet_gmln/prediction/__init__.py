"""Segments scans with a trained model. `Segmenter` is the entry point."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnunet_gmln.prediction.segmenter import Segmenter

__all__ = ["Segmenter"]


def __getattr__(name: str) -> type:
    if name != "Segmenter":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nnunet_gmln.prediction.segmenter import Segmenter  # torch loads only when it is needed

    return Segmenter
