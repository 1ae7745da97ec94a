"""The switch for GPU paths that are opt-in because they have been tested on CPUs only."""

import os
from typing import Literal, get_args

from nnunet_gmln.errors import InputError

VARIABLE = "NNUNET_GMLN_ACCELERATE"

Acceleration = Literal["compile", "graphs", "triton"]
ACCELERATIONS: tuple[Acceleration, ...] = get_args(Acceleration)


def is_enabled(acceleration: Acceleration) -> bool:
    """Whether NNUNET_GMLN_ACCELERATE, a comma-separated list or `all`, names this path."""
    names = os.environ.get(VARIABLE, "").lower().replace(",", " ").split()
    for name in names:
        if name != "all" and name not in ACCELERATIONS:
            raise InputError(f"{VARIABLE} names {name!r}. Use 'all' or any of: {', '.join(ACCELERATIONS)}.")
    return acceleration in names or "all" in names
