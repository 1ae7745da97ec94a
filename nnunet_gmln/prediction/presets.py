"""How much work a prediction does."""

from dataclasses import dataclass

from nnunet_gmln.errors import InputError


@dataclass(frozen=True)
class Preset:
    mirroring: bool
    tile_growth: float = 1.0  # a side up to this many times the patch's is covered by one, longer tile
    tile_step: float = 0.5


PRESETS = {
    "exact": Preset(mirroring=True),
    "fast": Preset(mirroring=False, tile_growth=1.5),
}


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"There is no preset {name!r}. Choose from: {', '.join(PRESETS)}.")
    return PRESETS[name]
