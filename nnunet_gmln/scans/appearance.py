"""What each contrast looks like beside the others, and so which image is which.

A scan's *looks* are a table [image, image, figure] of figures that no change of scale or offset alters. An
`Appearance` holds their centre and spread over many scans. Every way to assign the images to the contrasts gets a
misfit, and only the comparison of those decides, so that a scan from another scanner is not refused for being unusual.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations, product
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from nnunet_gmln.files import read_json
from nnunet_gmln.scans.miniature import Miniature
from nnunet_gmln.scans.names import MODALITIES

View = Literal["brain", "core"]  # a whole stripped brain, or the middle of a head

BUILT_IN_FILE = Path(__file__).with_name("appearance.json")

_FIGURES = 10
_SAMPLES, _MIN_SAMPLES = 20_000, 300
_CASES_IN_PRIOR = 2
_PREFER_LEARNED = 0.7
_TYPICAL, _UNUSUAL = 0.45, 1.6  # The misfit of real scans, of which the oddest has 1.3.
# The gain in fit that refuses a scan, as a share of the misfit that remains. Fewer images, or a head, need more.
_GAIN_OF_ORDER, _GAIN_OF_ABSENT, _GAIN_OF_TWIN, _GAIN_OF_NEGATIVE = 0.1, 0.6, 0.6, 0.3
# The centre and spread between two scans of one contrast: alike, and neither has anything beyond the other.
_TWINS = (
    (0.85, 0.8, 0.95, 0.05, 0.9, 0.1, 0.92, 0.08, 0, 0),
    (0.1, 0.1, 0.06, 0.06, 0.06, 0.06, 0.08, 0.08, 0.15, 0.08),
)


@dataclass(frozen=True)
class Looks:
    view: View
    contrasts: tuple[str, ...]  # what the images claim to be
    table: np.ndarray  # [2n, 2n, figures]; the second n images are the first with bright and dark exchanged

    @classmethod
    def of(cls, miniature: Miniature, contrasts: Sequence[str], view: View) -> Self | None:
        """None if the channels have too little in common to tell."""
        points = np.flatnonzero(np.logical_and.reduce(miniature.scanned))
        points = points[:: max(1, len(points) // _SAMPLES)]
        inner = points[np.logical_and.reduce(miniature.inner).take(points)]
        if len(inner) < _MIN_SAMPLES:
            return None
        values = np.stack([voxels.take(points) for voxels in miniature.channels])
        details = np.stack([voxels.take(inner) for voxels in miniature.details])
        with np.errstate(divide="ignore", invalid="ignore"):
            table = _table(np.vstack([values, -values]), np.vstack([details, -details]))
        return cls(view, tuple(contrasts), np.nan_to_num(table, posinf=0, neginf=0))


@dataclass(frozen=True)
class Appearance:
    view: View
    centre: np.ndarray  # [contrast, contrast, figures], for all of MODALITIES
    spread: np.ndarray

    @classmethod
    def learned(cls, cases: Sequence[Looks]) -> Self:
        """From cases of one view and one set of contrasts. A few cases cannot narrow the built-in spread."""
        prior, count = built_in(cases[0].view), len(cases[0].contrasts)
        tables = np.stack([case.table[:count, :count] for case in cases])
        median = np.median(tables, axis=0)
        cells = _cells([MODALITIES.index(contrast) for contrast in cases[0].contrasts])
        centre, spread = prior.centre.copy(), prior.spread.copy()
        centre[cells] += (median - centre[cells]) * len(cases) / (len(cases) + _CASES_IN_PRIOR)
        spread[cells] = np.maximum(spread[cells], 1.48 * np.median(np.abs(tables - median), axis=0))
        return cls(prior.view, centre, spread)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        shape = (len(MODALITIES), len(MODALITIES), _FIGURES)
        centre, spread = (
            np.array(content[key].split(), float).reshape(shape) for key in ("centre", "spread")
        )
        if content["view"] not in ("brain", "core") or not (np.isfinite(centre) & (spread > 0)).all():
            raise ValueError("appearance")
        return cls(content["view"], centre, spread)

    def to_json(self) -> dict[str, str]:
        """The figures are one line of text each, as people read and edit dataset.json."""
        tables = {"centre": self.centre, "spread": self.spread}
        return {"view": self.view} | {k: " ".join(f"{x:.3g}" for x in v.flat) for k, v in tables.items()}

    def misfit(self, looks: Looks, images: Sequence[int], contrasts: Sequence[int]) -> float:
        """The mean over the figures, each under Student's t, so that no single odd one decides."""
        centre, spread = self.centre[_cells(contrasts)], self.spread[_cells(contrasts)]
        twins = np.equal.outer(contrasts, contrasts) & ~np.eye(len(contrasts), dtype=bool)
        centre[twins], spread[twins] = _TWINS
        deviations = (looks.table[_cells(images)] - centre) / spread
        usual = self.spread[_cells([MODALITIES.index(contrast) for contrast in looks.contrasts])]
        return float(np.mean(2.5 * np.log1p(deviations**2 / 4) + np.log(spread / usual)))


@cache
def built_in(view: View) -> Appearance:
    return Appearance.from_json(read_json(BUILT_IN_FILE)[view])


@dataclass(frozen=True)
class Suspicion:
    """What some images look like instead of what they claim: a contrast, or None for their own negative."""

    instead: Mapping[int, str | None]
    misfit: float
    strength: float  # From 1 on it is certain enough to refuse.
    is_twin: bool = False  # One image looks like a second scan of another's contrast.


def strongest_suspicion(looks: Looks, learned: Appearance | None) -> Suspicion | None:
    """None if no other reading fits the images better than the one that they claim."""
    found = list(_suspicions(looks, _reference(looks, learned)))
    strongest = max(found, key=lambda suspicion: suspicion.strength)
    if strongest.strength < 1:
        return strongest if strongest.strength > 0 else None
    # The claim is wrong, and the likeliest cause need not be the one that takes the least evidence.
    likeliest = min((each for each in found if not each.is_twin), key=lambda suspicion: suspicion.misfit)
    return replace(likeliest, strength=strongest.strength)


def is_unusual(looks: Looks, learned: Appearance | None) -> bool:
    claimed = [MODALITIES.index(contrast) for contrast in looks.contrasts]
    return (learned or built_in(looks.view)).misfit(looks, range(len(claimed)), claimed) > _UNUSUAL


def _reference(looks: Looks, learned: Appearance | None) -> Appearance:
    """The model's own, unless the scan is plainly more like the built-in figures in whatever order."""
    if learned is None:
        return built_in(looks.view)
    images = range(len(looks.contrasts))
    own, general = (
        min(each.misfit(looks, images, order) for order in permutations(range(len(MODALITIES)), len(images)))
        for each in (learned, built_in(looks.view))
    )
    return learned if _PREFER_LEARNED * own < general else built_in(looks.view)


def _suspicions(looks: Looks, reference: Appearance) -> Iterator[Suspicion]:
    claimed = [MODALITIES.index(contrast) for contrast in looks.contrasts]
    images = range(len(claimed))
    as_claimed = reference.misfit(looks, images, claimed)
    caution = (len(MODALITIES) / len(images)) ** 2 * (2 if looks.view == "core" else 1)

    def suspicion(
        instead: Mapping[int, str | None], shown: Sequence[int], contrasts: Sequence[int], needed: float
    ) -> Suspicion:
        misfit = reference.misfit(looks, shown, contrasts)
        return Suspicion(instead, misfit, (as_claimed - misfit) / (needed * caution * max(misfit, _TYPICAL)))

    for order in product(range(len(MODALITIES)), repeat=len(images)):
        instead = {image: MODALITIES[order[image]] for image in images if order[image] != claimed[image]}
        if instead and len(set(order)) == len(order):
            needed = _GAIN_OF_ORDER if set(order) == set(claimed) else _GAIN_OF_ABSENT
            yield suspicion(instead, images, order, needed)
        elif (
            len(instead) == 1
        ):  # Never certain: T1ce may enhance little, and FLAIR resemble T1 after surgery.
            twin = suspicion(instead, images, order, _GAIN_OF_TWIN)
            yield replace(twin, strength=min(0.5, twin.strength), is_twin=True)
    for image in images:
        negative = [each + len(images) * (each == image) for each in images]
        yield suspicion({image: None}, negative, claimed, _GAIN_OF_NEGATIVE)


def _cells(indices: Sequence[int]) -> tuple[np.ndarray, ...]:
    return np.ix_(indices, indices)


def _table(values: np.ndarray, details: np.ndarray) -> np.ndarray:
    """For samples [images, points]. The diagonal describes each image alone."""
    # How the default sort breaks ties depends on NumPy's version and on the processor.
    ranks, detail_ranks = (
        each.argsort(axis=1, stable=True).argsort(axis=1) / each.shape[1] for each in (values, details)
    )
    kinship = np.corrcoef(detail_ranks)
    # What one image has beyond another is lopsided if it is enhancement, which only ever brightens.
    scaled = details / details.std(axis=1, keepdims=True)
    beyond = np.sort(scaled[:, None] - kinship[..., None].astype(np.float32) * scaled[None])
    between = [
        np.corrcoef(ranks),
        kinship,
        *(_mean_where(chosen, ranks) for chosen in (ranks > 0.99, ranks < 0.01, ranks > 0.9, ranks < 0.1)),
        *(_mean_where(chosen, detail_ranks) for chosen in (detail_ranks > 0.99, detail_ranks < 0.01)),
        *(_lopsidedness(beyond, share) for share in (0.003, 0.03)),
    ]
    values, details = np.sort(values), np.sort(details)
    alone = [
        *(np.arcsinh(_reach(values, share)) for share in (0.01, 0.05, 0.25, 0.95, 0.99, 0.998)),
        *(_lopsidedness(details, share) for share in (0.003, 0.05)),
        *(np.log(np.abs(_reach(details, share))) for share in (0.997, 0.003)),
    ]
    table = np.stack(between, axis=-1)
    table[np.diag_indices(len(values))] = np.stack(alone, axis=-1)
    return table


def _mean_where(chosen: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """[i, j] is the mean rank in image j of the points chosen in image i."""
    return chosen @ ranks.T / chosen.sum(axis=1, keepdims=True)


def _reach(ordered: np.ndarray, share: float) -> np.ndarray:
    """How far a quantile lies from the median, in interquartile ranges."""
    at, lower, middle, upper = (
        ordered[..., int(each * ordered.shape[-1])] for each in (share, 0.25, 0.5, 0.75)
    )
    return (at - middle) / (upper - lower)


def _lopsidedness(ordered: np.ndarray, share: float) -> np.ndarray:
    return np.log(-_reach(ordered, 1 - share) / _reach(ordered, share))
