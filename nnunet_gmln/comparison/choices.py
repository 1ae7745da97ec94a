"""The options of `nnunet-gmln compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Choices:
    baseline: str | None = None
    protocol: str | None = None
    metric: str | None = None
    region: str | None = None
    margin: float = 1.0
    renames: Mapping[str, str] = field(default_factory=dict)
    examples: Sequence[str] = ()  # by default the best, median and worst case
    scans: bool = True
    workers: int | None = None
    # The rest is for a cross-validation.
    runs: Sequence[str] | None = None
    folds: Sequence[int] | None = None
    ensembles: Sequence[str] | None = None  # None for the usual ones
    postprocess: bool = True
