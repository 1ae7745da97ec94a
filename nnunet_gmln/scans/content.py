"""Whether each channel is what it claims to be, and whether they belong together.

The checks run in an order in which one fault does not pass for another, and stop after the first that refuses.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import combinations

import numpy as np

from nnunet_gmln.scans import appearance, background, brain, values
from nnunet_gmln.scans.alignment import Misalignment, misalignments
from nnunet_gmln.scans.expectations import Expectations
from nnunet_gmln.scans.grid import Grid
from nnunet_gmln.scans.masks import border
from nnunet_gmln.scans.miniature import Miniature, correlation
from nnunet_gmln.scans.names import modality_of

_MEANT_AS_MASK = re.compile(r"mask|seg|label|prior|nonorm", re.IGNORECASE)
_EXTREME_IN_BRAIN, _EXTREME_ELSEWHERE = 10, 100  # Real brains reach 7; a hot lesion on PET reaches far more.
_MIN_BRAIN_ML, _SMALL_BRAIN_ML = 280, 700  # A newborn's has about 400.
_MAX_BRAIN_MM, _MAX_HEAD_MM, _MAX_HEAD_ML = 280, 600, 7500
_SIZE_AGAINST_TRAINING = 8
_SAME_IN_BRAIN, _SAME_ELSEWHERE = 0.96, 0.998  # Real T1 and T1ce reach 0.85, and two phases of CT far more.
_NEARLY_EMPTY = 0.25  # Of the fullest channel. Real FLAIR scans can miss a third of the brain.
_SHORT_COVERAGE = 0.97
_CUT_OFF = 0.4  # A whole brain ends in slices with under 0.15 of its widest one's area.
_COARSER_THAN_TRAINING = 1.9
_ABOUT_SKULLS = "`predict --raw` removes the skull, and `import --allow-skull` keeps it"
_DIRECTIONS = ("top to bottom", "front to back", "left to right")


class Verdict(Enum):
    REFUSE = auto()
    FLAG = auto()  # There is a mask, which is less certain than usual.
    REPAIR = auto()  # The mask is as from a clean copy.


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    cause: str
    channel: int = 0  # whose file is named


class Inspection:
    """Runs on construction. `channels` are then repaired, and still lie on `grid`."""

    def __init__(
        self, channels: Sequence[np.ndarray], names: Sequence[str], grid: Grid, expected: Expectations
    ) -> None:
        self._names, self._expected = list(names), expected
        self._contrasts = [modality_of(name) or name for name in names]
        upright = grid.oriented("LPS")
        self._voxel_mm = np.array(upright.spacing[::-1])
        self._channels = self._uncleared = [grid.reorder(voxels, upright) for voxels in channels]
        self._signs_of_skull: dict[int, str] = {}
        self.findings: list[Finding] = []
        self.looks: appearance.Looks | None = None
        together = [self._copies, self._alignment]
        if expected.brain:
            checks = [self._background, self._values, self._size_of_brain, *together]
            checks += [self._contrast, self._skull, self._field_of_view]
        else:
            checks = [self._values, self._size_against_training, *together]
        for check in (*checks, self._resolution):
            self.findings += check()
            if not expected.trust and any(finding.verdict is Verdict.REFUSE for finding in self.findings):
                break
        self.skull_stripped = not self._signs_of_skull if expected.brain else None
        self.channels = [upright.reorder(voxels, grid) for voxels in self._channels]

    @cached_property
    def miniature(self) -> Miniature:
        return Miniature.of(self._channels, self._voxel_mm)

    @cached_property
    def _core(self) -> Miniature:
        return brain.core_of_head(self.miniature)

    @property
    def _skull_is_the_cause(self) -> bool:
        return bool(self._signs_of_skull and self._expected.skull_stripped)

    @cached_property
    def _footprints(self) -> list[brain.Footprint]:
        return [brain.Footprint.of(voxels, self._voxel_mm) for voxels in self._channels]

    def _background(self) -> Iterator[Finding]:
        found = [background.Background.of(voxels) for voxels in self._channels]
        self._channels = self._uncleared = background.zero_constant_backgrounds(self._channels, found)
        for index, (name, each) in enumerate(zip(self._names, found, strict=True)):
            if not each.is_quiet:
                self._signs_of_skull[index] = "its background is noisy"
            elif each.is_constant and each.level:
                yield Finding(Verdict.REPAIR, f"a background of {each.level:g} in {name} was set to 0")
        if not self._signs_of_skull:
            self._channels = background.with_dark_gaps(self._channels, found)
            if cleared := background.without_strays(self._channels, found):
                self._channels = cleared
                yield _CLEARED

    def _values(self) -> Iterator[Finding]:
        self._channels, is_brain = list(self._channels), self._expected.brain
        for index, name in enumerate(self._names):
            if _MEANT_AS_MASK.search(name):
                continue
            voxels = self._channels[index]
            if values.is_mask(voxels, background_is_zero=is_brain and index not in self._signs_of_skull):
                yield Finding(Verdict.REFUSE, f"{name} is a mask or a label map, not a scan", index)
                continue
            voxels, count = values.without_extremes(
                voxels, _EXTREME_IN_BRAIN if is_brain else _EXTREME_ELSEWHERE
            )
            if count:
                self._channels[index] = voxels
                yield Finding(
                    Verdict.REPAIR, f"{count} extreme voxel(s) of {name} got their neighbours' value"
                )
            if values.has_wrapped(voxels):
                cause = f"{name} has wrapped around, as when its values overflow the integers that they are saved as"
                yield Finding(Verdict.REFUSE, cause, index)
            elif is_brain and np.count_nonzero((sample := values.sample_of(voxels)) < 0) > 0.95 * sample.size:
                cause = f"{name} is negated or inverted: its tissue is darker than its background"
                yield Finding(Verdict.REFUSE, cause, index)

    def _size_of_brain(self) -> Iterator[Finding]:
        largest = max(self._footprints, key=lambda footprint: footprint.millilitres)
        longest = max(largest.extent_mm)
        may_be_head = self._signs_of_skull or brain.MAX_BRAIN_ML < largest.millilitres < _MAX_HEAD_ML
        too_long = longest > (_MAX_HEAD_MM if may_be_head else _MAX_BRAIN_MM)
        if largest.millilitres < _MIN_BRAIN_ML or too_long:
            yield self._impossible_size(
                f"no brain fills {largest.millilitres:,.3g} mL and is {longest:.3g} mm long"
            )
        for index, footprint in enumerate(self._footprints):
            if footprint.millilitres > brain.MAX_BRAIN_ML and not too_long:
                self._signs_of_skull.setdefault(
                    index,
                    f"it fills {footprint.millilitres:,.0f} mL, and a brain less than {brain.MAX_BRAIN_ML:,}; "
                    "or else its voxel size is wrong",
                )
            elif footprint.millilitres < _NEARLY_EMPTY * min(largest.millilitres, brain.MAX_BRAIN_ML):
                share = footprint.millilitres / largest.millilitres
                cause = f"{self._names[index]} is nearly empty (it covers {share:.0%} of the brain)"
                yield Finding(Verdict.REFUSE, cause, index)

    def _size_against_training(self) -> Iterator[Finding]:
        longest, usual = max(self._footprints[0].extent_mm), self._expected.longest_side_mm
        if usual and not 1 / _SIZE_AGAINST_TRAINING < longest / usual < _SIZE_AGAINST_TRAINING:
            yield self._impossible_size(f"it is {longest:.3g} mm long, and a training scan about {usual:.3g}")

    def _impossible_size(self, evidence: str) -> Finding:
        voxel = "x".join(f"{side:g}" for side in self._voxel_mm[::-1])
        cause = f"the scan has an impossible size ({evidence}); is its voxel size of {voxel} mm right?"
        return Finding(Verdict.REFUSE, cause)

    def _copies(self) -> Iterator[Finding]:
        if self._skull_is_the_cause:
            return
        miniature = self._core if self._signs_of_skull else self.miniature
        details, inner = miniature.details, miniature.inner
        same = _SAME_IN_BRAIN if self._expected.brain else _SAME_ELSEWHERE
        for first, second in combinations(range(len(details)), 2):
            both = inner[first] & inner[second]
            if abs(correlation(details[first][both], details[second][both])) > same:
                cause = f"{self._names[second]} is the same image as {self._names[first]}, given twice"
                yield Finding(Verdict.REFUSE, cause, second)

    def _alignment(self) -> Iterator[Finding]:
        if self._skull_is_the_cause:
            return
        for found in misalignments(self.miniature):
            # Elsewhere in the body, channels such as CT and PET may well share no edges.
            if self._expected.brain or not found.unrelated:
                cause = f"{self._names[found.channel]} {_describe(found)}"
                yield Finding(Verdict.FLAG if found.is_slight else Verdict.REFUSE, cause, found.channel)

    def _contrast(self) -> Iterator[Finding]:
        suspicion = None if self._signs_of_skull else self._suspicion(self.miniature, "brain")
        # Scalp is told from T1 alone; on T2 or T1ce a stripped brain's bright rim would pass for it.
        instead = suspicion.instead if suspicion and suspicion.strength > 0.5 else {}
        contrasts = [instead.get(index, claimed) for index, claimed in enumerate(self._contrasts)]
        t1 = contrasts.index("T1") if "T1" in contrasts else None
        if not self._signs_of_skull and t1 is not None and brain.has_scalp(self._channels[t1]):
            self._signs_of_skull[t1] = "a layer like scalp and skull surrounds the brain"
        if self._skull_is_the_cause:
            return
        if self._signs_of_skull:
            suspicion = self._suspicion(self._core, "core")
        if suspicion and suspicion.strength > 0.25:
            certain = suspicion.strength >= 1
            cause = self._describe_suspicion(suspicion, "are" if certain else "may be")
            yield Finding(Verdict.REFUSE if certain else Verdict.FLAG, cause, min(suspicion.instead))
        elif self.looks and appearance.is_unusual(self.looks, self._learned(self.looks.view)):
            yield Finding(Verdict.FLAG, "the contrasts look unlike those of the training scans")

    def _suspicion(self, miniature: Miniature, view: appearance.View) -> appearance.Suspicion | None:
        distinct = len(set(self._contrasts)) == len(self._contrasts)
        self.looks = appearance.Looks.of(miniature, self._contrasts, view) if distinct else None
        return appearance.strongest_suspicion(self.looks, self._learned(view)) if self.looks else None

    def _learned(self, view: appearance.View) -> appearance.Appearance | None:
        learned = self._expected.appearance
        return learned if learned and learned.view == view else None

    def _describe_suspicion(self, suspicion: appearance.Suspicion, verb: str) -> str:
        if suspicion.is_twin:
            ((first, contrast),) = suspicion.instead.items()
            twin = self._names[self._contrasts.index(str(contrast))]
            return f"{self._names[first]} and {twin} {verb} two scans of one contrast"
        likenesses = ", and ".join(
            f"the image given as {self._names[index]} looks like {contrast or 'its negative'}"
            for index, contrast in suspicion.instead.items()
        )
        order = [suspicion.instead.get(index) or claimed for index, claimed in enumerate(self._contrasts)]
        if len(suspicion.instead) > 1 and sorted(order) == sorted(self._contrasts):
            return f"the channels {verb} swapped: {likenesses}; the order that fits is {', '.join(order)}"
        return f"the channels {verb} mixed up: {likenesses}"

    def _skull(self) -> Iterator[Finding]:
        if self._signs_of_skull and _CLEARED in self.findings:  # Around a head, that was air.
            self.findings.remove(_CLEARED)
            self._channels = [
                np.where(cleared == 0, uncleared, cleared)
                for cleared, uncleared in zip(self._channels, self._uncleared, strict=True)
            ]
        if self._expected.skull_stripped:
            for index, sign in self._signs_of_skull.items():
                cause = f"{self._names[index]} is not skull-stripped ({sign})"
                yield Finding(Verdict.REFUSE, f"{cause}; {_ABOUT_SKULLS}", index)
        elif self._expected.skull_stripped is False and not self._signs_of_skull:
            yield Finding(
                Verdict.REFUSE, "the scan is skull-stripped, but the model was trained on whole heads"
            )

    def _field_of_view(self) -> Iterator[Finding]:
        if self._signs_of_skull:
            return
        fullest = max(self._footprints, key=lambda footprint: footprint.millilitres)
        if fullest.flattest_end > _CUT_OFF:
            yield Finding(Verdict.FLAG, "short field of view: the brain is cut off")
        elif fullest.millilitres < _SMALL_BRAIN_ML:
            cause = f"the brain is small ({fullest.millilitres:.0f} mL); unless it is an infant's, check the voxel size"
            yield Finding(Verdict.FLAG, cause)
        # Channels that were stripped or resampled apart differ at the surface.
        interior = np.logical_or.reduce(self.miniature.inner)
        interior &= ~border(interior)
        for name, footprint, scanned in zip(
            self._names, self._footprints, self.miniature.scanned, strict=True
        ):
            share = scanned[interior].mean() if interior.any() else 1
            if share < _SHORT_COVERAGE or footprint.flattest_end > _CUT_OFF >= fullest.flattest_end:
                yield Finding(
                    Verdict.FLAG, f"short field of view: {name} covers only {share:.0%} of the brain"
                )

    def _resolution(self) -> Iterator[Finding]:
        coarsest, usual = self._voxel_mm.max(), self._expected.coarsest_voxel_mm
        if usual and coarsest >= _COARSER_THAN_TRAINING * usual:
            yield Finding(
                Verdict.FLAG, f"thick slices: {coarsest:.3g} mm, where the training scans had {usual:.3g}"
            )


_CLEARED = Finding(Verdict.REPAIR, "faint values or specks around the brain were set to 0")


def _describe(found: Misalignment) -> str:
    if found.unrelated:
        return (
            "does not show the same anatomy as the other channels; it is another person's, or not registered"
        )
    if found.flipped_axes:
        return f"is flipped {' and '.join(_DIRECTIONS[axis] for axis in found.flipped_axes)} against the other channels"
    motions = [f"shifted by {found.shift_mm:.0f} mm"] * (found.shift_mm >= 2)
    motions += [f"turned by {found.degrees:.0f} degrees"] * (found.degrees >= 2)
    return f"is {' and '.join(motions)} against the other channels"
