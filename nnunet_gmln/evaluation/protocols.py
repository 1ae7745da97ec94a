"""The rules of the BraTS scorers, as data. docs/evaluation.md spells them out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nnunet_gmln.brats.editions import Edition
from nnunet_gmln.errors import InputError

PROTOCOLS = ("legacy", "brats2023", "brats2024")
_LEGACY_PENALTY = 373.12866
_MAIN_REGIONS = ("WT", "TC", "ET")


@dataclass(frozen=True)
class LesionRule:
    dilation: int  # voxels
    threshold: float  # mm3 in the reference, voxels in the prediction


@dataclass(frozen=True)
class Protocol:
    name: str
    challenge: str | None
    regions: Mapping[str, tuple[int, ...]]  # the label values of each region that is reported
    penalty: float | None  # HD95 for a missed or invented mask; None for the image's diagonal in voxels
    lesion_rules: Mapping[str, LesionRule] = field(default_factory=dict)
    with_nsd: bool = False
    groups_predictions: bool = False
    joins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    bridges: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # regions that only serve `joins`

    def __str__(self) -> str:
        return f"{self.name} ({self.challenge})" if self.lesion_rules else self.name


def plain_protocol(regions: Mapping[str, tuple[int, ...]]) -> Protocol:
    """Whole-region scores of any regions, by the legacy rules."""
    return Protocol("legacy", None, regions, _LEGACY_PENALTY)


def get_protocol(edition: Edition, name: str | None = None) -> Protocol:
    """The edition's own protocol, or the named one with the edition's challenge and labels."""
    name = name or edition.protocol
    if name not in PROTOCOLS:
        raise InputError(f"There is no protocol {name!r}. The protocols are {', '.join(PROTOCOLS)}.")
    if name == "legacy":
        return replace(plain_protocol(_regions(edition, _MAIN_REGIONS)), challenge=edition.challenge)
    return _brats2023(edition) if name == "brats2023" else _brats2024(edition)


def _regions(edition: Edition, names: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    return {name: edition.region(name) for name in names}


def _rule_of_2023(challenge: str) -> LesionRule:
    return {"MEN": LesionRule(1, 50), "MET": LesionRule(1, 2)}.get(challenge, LesionRule(3, 50))


def _brats2023(edition: Edition) -> Protocol:
    rules = dict.fromkeys(_MAIN_REGIONS, _rule_of_2023(edition.challenge))
    return Protocol("brats2023", edition.challenge, _regions(edition, _MAIN_REGIONS), 374, rules)


def _brats2024(edition: Edition) -> Protocol:
    base = replace(_brats2023(edition), name="brats2024", with_nsd=True)
    if edition.challenge == "MEN":
        return base
    base = replace(base, groups_predictions=True)
    if edition.challenge == "PED":
        regions = _regions(edition, (*_MAIN_REGIONS, "NETC", "CC", "ED"))
        return replace(base, regions=regions, lesion_rules=dict.fromkeys(regions, LesionRule(5, 10)))
    if edition.challenge == "GLI":
        regions = _regions(edition, (*_MAIN_REGIONS, "NETC", "SNFH", "RC"))
        rules = {
            name: LesionRule(5 if name in ("NETC", "RC") else 3, 10 if name == "ET" else 20)
            for name in regions
        }
        joins = {
            "NETC": ("ET", "RC"),
            "ET": ("NETC", "RC"),
            "RC": ("ET", "NETC"),
            "SNFH": ("ET", "RC", "NETC"),
        }
        return replace(base, regions=regions, penalty=337, lesion_rules=rules, joins=joins)
    if edition.challenge == "MET":
        base = replace(base, regions=_regions(edition, (*_MAIN_REGIONS, "RC")), penalty=None)
    rules = dict.fromkeys((*base.regions, "NETC"), _rule_of_2023(edition.challenge))
    return replace(base, lesion_rules=rules, joins={"ET": ("NETC",)}, bridges=_regions(edition, ("NETC",)))
