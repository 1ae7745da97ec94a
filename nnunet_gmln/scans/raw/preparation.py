"""Registers a case's channels to its T1ce, puts them on one 1 mm grid and removes the skull."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.alignment import Misalignment
from nnunet_gmln.scans.checking import Given
from nnunet_gmln.scans.grid import Grid
from nnunet_gmln.scans.masks import bounding_box
from nnunet_gmln.scans.names import modality_of
from nnunet_gmln.scans.raw import stripping
from nnunet_gmln.scans.raw.motion import Anchor
from nnunet_gmln.scans.raw.picture import Picture
from nnunet_gmln.scans.raw.resampling import cropped, isotropic, resample
from nnunet_gmln.scans.volumes import Volume

_T1_WEIGHTED = ("T1ce", "T1")
_FIELD_OF_VIEW_MM = (40, 500)
_MARGIN_MM = 18  # around the brain, which keeps the skull in the picture
_THICK_MM = 3.0


@dataclass(frozen=True)
class RawScan:
    given: Given  # all on `grid`
    grid: Grid
    template: Volume  # the anchor as it was scanned
    flags: tuple[str, ...]
    picture: Picture

    def to_template(self, array: np.ndarray) -> np.ndarray:
        """Labels [z, y, x] or probabilities [class, z, y, x], from `grid` to the template's."""
        if array.ndim == 4:
            return np.stack([self.to_template(each) for each in array])
        is_float = array.dtype.kind == "f"  # Outside, the background's probability is not 0.
        return resample(array, self.grid, self.template.grid, extend=is_float).astype(array.dtype, copy=False)

    def write_picture(self, path: Path) -> None:
        self.picture.write(path)


def prepare_raw(
    given: Given,
    channels: Sequence[str],
    *,
    strip: bool = True,
    brain_mask: Path | None = None,
    trust: bool = False,
) -> RawScan:
    """`given` holds those of `channels` that the case has. With `trust`, a failed registration is only flagged."""
    if brain_mask and not strip:
        raise InputError(f"{brain_mask}: the model was trained on whole heads, so it takes no brain mask")
    modalities = {index: modality_of(channels[index]) for index in sorted(given)}
    weighted = [
        index for wanted in _T1_WEIGHTED for index, modality in modalities.items() if modality == wanted
    ]
    order = list(dict.fromkeys([*weighted, *modalities]))
    source, template = given[order[0]]
    volumes = {index: _as_floats(*given[index]) for index in order}
    anchor, grid = volumes[order[0]], isotropic(template.grid, 1.0)

    brain = stripping.read_brain_mask(brain_mask) if brain_mask else None
    if strip and not brain:
        if not weighted:
            raise InputError(
                f"{source}: the skull can be removed only with a T1 or T1ce, or with a brain_mask"
            )
        brain = Volume(stripping.find_brain(resample(anchor.voxels, anchor.grid, grid)).view(np.uint8), grid)
        stripping.check_brain(brain.voxels, source)

    motions: dict[int, sitk.Transform | None] = {order[0]: None}
    registration, flags = Anchor(anchor, brain), []
    for index in order[1:]:
        motions[index], fault = registration.motion_to(volumes[index])
        if fault:
            flags.append(_failure(channels[index], channels[order[0]], fault))
            if not (fault.is_slight or trust):
                raise InputError(f"{given[index][0]}: {flags[-1]}")

    inside = None
    if brain:
        drawn_on = next((index for index in order if brain.grid.matches(volumes[index].grid)), order[0])
        inside = resample(brain.voxels, brain.grid, grid, motions[drawn_on] if brain_mask else None) != 0
        stripping.check_brain(inside, str(brain_mask or source))
        box = bounding_box(inside, _MARGIN_MM)
        grid, inside = cropped(grid, box), inside[box]
    heads = {index: resample(each.voxels, each.grid, grid, motions[index]) for index, each in volumes.items()}
    prepared = {
        index: (given[index][0], Volume(heads[index] if inside is None else heads[index] * inside, grid))
        for index in sorted(heads)
    }
    picture = Picture.of({channels[index]: head for index, head in heads.items()}, inside)
    return RawScan(prepared, grid, template, (*flags, *_thick_slices(volumes, channels)), picture)


def _as_floats(source: str, volume: Volume) -> Volume:
    extent = np.multiply(volume.grid.size, volume.grid.spacing)
    if extent.min() < _FIELD_OF_VIEW_MM[0] or extent.max() > _FIELD_OF_VIEW_MM[1]:
        sides = "x".join(f"{side:.3g}" for side in extent)
        raise InputError(f"{source}: covers {sides} mm, which is no scan of a head; is its voxel size right?")
    if volume.voxels.min() == volume.voxels.max():
        raise InputError(f"{source}: is empty")
    return Volume(volume.voxels.astype(np.float32, copy=False), volume.grid)


def _failure(channel: str, anchor: str, fault: Misalignment) -> str:
    if fault.flipped_axes:
        cause = "it fits better when mirrored, so one of their headers has the wrong orientation"
    elif fault.unrelated:
        cause = "they show the same anatomy in no position that was tried; is it this person's, and the right way up?"
    else:
        cause = f"it remains {fault.shift_mm:.0f} mm and {fault.degrees:.0f} degrees off"
    return f"{channel} could not be registered to {anchor}: {cause}"


def _thick_slices(volumes: Mapping[int, Volume], channels: Sequence[str]) -> tuple[str, ...]:
    coarsest = {channels[index]: max(volumes[index].grid.spacing) for index in sorted(volumes)}
    thick = [
        f"{name} {millimetres:.3g} mm" for name, millimetres in coarsest.items() if millimetres > _THICK_MM
    ]
    return (f"thick slices: {', '.join(thick)}",) if thick else ()
