"""How much work a prediction does."""

from dataclasses import dataclass

from nnunet_gmln.errors import InputError


@dataclass(frozen=True)
class Preset:
    mirroring: bool
    fewest_tiles: bool  # only as many of nnU-Net's tiles as it takes to cover the scan's non-zero voxels


PRESETS = {
    "exact": Preset(mirroring=True, fewest_tiles=False),
    "fast": Preset(mirroring=False, fewest_tiles=True),
}


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"There is no preset {name!r}. Choose from: {', '.join(PRESETS)}.")
    return PRESETS[name]
