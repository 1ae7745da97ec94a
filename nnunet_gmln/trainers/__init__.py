"""nnU-Net trainers. Any trainer's name, such as `nnUNetTrainerGMLN_100epochs`, can be imported from here."""

import re
from functools import cache


def __getattr__(name: str) -> type:
    match = re.fullmatch(r"(nnUNetTrainer\w+?)(?:_([1-9]\d*)epochs?)?", name)
    trainer = _trainer(name, match[1], match[2]) if match else None
    if trainer is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return trainer


@cache
def _trainer(name: str, base_name: str, epochs: str | None) -> type | None:
    from nnunet_gmln.trainers.named import TRAINERS

    base = TRAINERS.get(base_name)
    if base is None or epochs is None:
        return base
    return type(name, (base,), {"epochs_in_name": int(epochs), "__module__": __name__})
