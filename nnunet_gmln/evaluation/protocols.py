"""The rules of the BraTS scorers, as data. docs/evaluation.md spells them out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nnunet_gmln.brats.editions import Edition
from nnunet_gmln.errors import InputError

PROTOCOLS = ("legacy", "brats2023", "brats2024", "brats2026")
_LEGACY_PENALTY = 373.12866
MAIN_REGIONS = ("WT", "TC", "ET")
_FURTHER_REGIONS = {"GLI": ("NETC", "SNFH", "RC"), "PED": ("NETC", "CC", "ED"), "MET": ("RC",)}  # since 2024


@dataclass(frozen=True)
class LesionRule:
    dilation: int  # voxels
    threshold: float  # mm3 in the reference, voxels in the prediction


@dataclass(frozen=True)
class SmallLesions:
    mm3: float  # below which a lesion counts for detection alone
    dice: float  # from which a lesion is detected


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
    erases_by_volume: bool = False  # the prediction's threshold is in mm3 too
    counts_false_positives: bool = True
    one_to_one: bool = False  # in place of `lesion_rules`
    small_lesions: SmallLesions | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.challenge})" if self.lesion_rules or self.one_to_one else self.name


def plain_protocol(regions: Mapping[str, tuple[int, ...]]) -> Protocol:
    """Whole-region scores of any regions, by the legacy rules."""
    return Protocol("legacy", None, regions, _LEGACY_PENALTY)


def get_protocol(edition: Edition, name: str | None = None) -> Protocol:
    """The edition's own protocol, or the named one with the edition's challenge and labels."""
    name = name or edition.protocol
    if name not in PROTOCOLS:
        raise InputError(f"There is no protocol {name!r}. The protocols are {', '.join(PROTOCOLS)}.")
    if name == "legacy":
        return replace(plain_protocol(_regions(edition)), challenge=edition.challenge)
    return {"brats2023": _brats2023, "brats2024": _brats2024, "brats2026": _brats2026}[name](edition)


def _regions(edition: Edition, *, further: bool = False) -> dict[str, tuple[int, ...]]:
    main = ("GTV",) if edition.challenge == "MEN-RT" else MAIN_REGIONS
    names = (*main, *(_FURTHER_REGIONS.get(edition.challenge, ()) if further else ()))
    return {name: edition.region(name) for name in names}


def _rule_of_2023(challenge: str) -> LesionRule:
    if challenge.startswith("MEN"):
        return LesionRule(1, 50)
    return LesionRule(1, 2) if challenge == "MET" else LesionRule(3, 50)


def _brats2023(edition: Edition) -> Protocol:
    rules = dict.fromkeys(_regions(edition), _rule_of_2023(edition.challenge))
    return Protocol("brats2023", edition.challenge, _regions(edition), 374, rules)


def _brats2024(edition: Edition) -> Protocol:
    regions = _regions(edition, further=True)
    base = replace(_brats2023(edition), name="brats2024", regions=regions, with_nsd=True)
    if edition.challenge in ("MEN", "GOAT"):  # scored as in 2023
        return base
    base = replace(base, groups_predictions=True)
    if edition.challenge == "MEN-RT":
        return replace(base, penalty=None, erases_by_volume=True, counts_false_positives=False)
    if edition.challenge == "PED":
        return replace(base, lesion_rules=dict.fromkeys(regions, LesionRule(5, 10)))
    if edition.challenge == "GLI":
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
        return replace(base, penalty=337, lesion_rules=rules, joins=joins)
    if edition.challenge == "MET":
        base = replace(base, penalty=None)
    rules = dict.fromkeys((*regions, "NETC"), _rule_of_2023(edition.challenge))
    return replace(
        base, lesion_rules=rules, joins={"ET": ("NETC",)}, bridges={"NETC": edition.region("NETC")}
    )


def _brats2026(edition: Edition) -> Protocol:
    regions = _regions(edition, further=True)
    small = SmallLesions(mm3=27, dice=0.2) if edition.challenge == "MET" else None
    return Protocol("brats2026", edition.challenge, regions, 373, one_to_one=True, small_lesions=small)
