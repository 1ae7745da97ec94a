"""Finds how the head moved between two sequences, and checks the answer with the alignment test."""

from collections.abc import Iterator

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.special import rel_entr

from nnunet_gmln.scans.alignment import Misalignment, agreement, misalignments
from nnunet_gmln.scans.masks import dilate
from nnunet_gmln.scans.miniature import Miniature
from nnunet_gmln.scans.raw.resampling import centre_of, isotropic, resample
from nnunet_gmln.scans.registration import register
from nnunet_gmln.scans.volumes import Volume

_VOXEL_MM = 2.0
_SKULL_VOXELS = 5  # The skull moves with the brain and has the strongest edges; the neck and the jaw do not.
_CLEARLY_BETTER = 1.1
_TURN = np.radians(30)


class Anchor:
    """The channel that the others are registered to, within `brain`, or else within its whole head."""

    def __init__(self, volume: Volume, brain: Volume | None) -> None:
        coarse = _coarse(volume)
        self._grid, self._voxels, self._head = coarse.grid, coarse.voxels, _head(coarse.voxels)
        self._inside = resample(brain.voxels, brain.grid, self._grid) != 0 if brain else self._head
        # All vouch for the next, as FLAIR may share few edges with T1ce alone.
        self._aligned = [self._voxels]
        self._without_skull = self._grid.image(self._inside.view(np.uint8))
        self._with_skull = self._grid.image(dilate(self._inside, _SKULL_VOXELS).view(np.uint8))

    def motion_to(self, volume: Volume) -> tuple[sitk.Euler3DTransform, Misalignment | None]:
        """From the anchor's points to the volume's, with what is wrong if no start led to a good one."""
        coarse = _coarse(volume)
        failures = []
        for start in self._starts(coarse):
            motion, moved = self._register(coarse, start)
            if not (fault := self._fault(moved)):
                if self._is_mirrored(moved):
                    return motion, Misalignment(1, flipped_axes=(2,))
                # Each sequence displaces the skull's fat by a few millimetres, but the brain alone can mislead.
                fits = (motion, moved), self._register(coarse, motion, finely=True)
                motion, moved = max(fits, key=lambda fit: agreement(self._miniature(fit[1])))
                self._aligned.append(moved)
                return motion, None
            failures.append((motion, fault))
        return min(failures, key=lambda failure: (not failure[1].is_slight, failure[1].unrelated))

    def _register(
        self, moving: Volume, start: sitk.Euler3DTransform, *, finely: bool = False
    ) -> tuple[sitk.Euler3DTransform, np.ndarray]:
        region, levels = (self._without_skull, (1,)) if finely else (self._with_skull, (4, 2, 1))
        images = self._grid.image(self._voxels), moving.grid.image(moving.voxels)
        motion = register(*images, region, start, shrink_factors=levels, samples=10_000, iterations=80)
        return motion, resample(moving.voxels, moving.grid, self._grid, motion)

    def _is_mirrored(self, moved: np.ndarray) -> bool:
        """A brain is so nearly symmetric that its mirror image registers too, only less well."""
        centre = centre_of(self._inside, self._grid)
        shift = np.subtract(centre_of(self._inside[..., ::-1], self._grid), centre)
        start = sitk.Euler3DTransform(centre, 0, 0, 0, shift.tolist())
        mirrored = self._register(Volume(moved[..., ::-1], self._grid), start)[1]
        both = self._inside & (moved != 0) & (mirrored != 0)
        as_given, as_mirrored = (
            _mutual_information(self._voxels[both], each[both]) for each in (moved, mirrored)
        )
        return as_mirrored > _CLEARLY_BETTER * as_given

    def _starts(self, moving: Volume) -> Iterator[sitk.Euler3DTransform]:
        """As the headers say; then with the heads' centres together, and also turned about each axis."""
        centre = centre_of(self._inside, self._grid)
        yield sitk.Euler3DTransform(centre)
        shift = np.subtract(centre_of(_head(moving.voxels), moving.grid), centre_of(self._head, self._grid))
        for angles in (np.zeros(3), *(sign * _TURN * axis for axis in np.eye(3) for sign in (1, -1))):
            yield sitk.Euler3DTransform(centre, *angles.tolist(), shift.tolist())

    def _fault(self, moved: np.ndarray) -> Misalignment | None:
        if np.count_nonzero(moved[self._inside]) < np.count_nonzero(self._voxels[self._inside]) / 4:
            return Misalignment(1, unrelated=True)
        return next(misalignments(self._miniature(moved)), None)

    def _miniature(self, moved: np.ndarray) -> Miniature:
        return Miniature.of([voxels * self._inside for voxels in (*self._aligned, moved)], self._grid.spacing)


def _coarse(volume: Volume) -> Volume:
    """With 2 mm voxels, and without the few bright ones that would take up most of a histogram."""
    grid = isotropic(volume.grid, _VOXEL_MM)
    voxels = resample(volume.voxels, volume.grid, grid)
    return Volume(np.minimum(voxels, np.quantile(voxels[voxels > voxels.mean()], 0.995)), grid)


def _head(voxels: np.ndarray) -> np.ndarray:
    tissue = voxels > voxels.min() + (voxels.mean() - voxels.min()) / 2
    return np.stack([ndimage.binary_fill_holes(axial) for axial in tissue])


def _mutual_information(first: np.ndarray, second: np.ndarray) -> float:
    joint = np.histogram2d(first, second, 32)[0] / max(1, first.size)
    return float(rel_entr(joint, np.outer(joint.sum(axis=1), joint.sum(axis=0))).sum())
