"""What the name of a file or a case says."""

import re
from collections.abc import Sequence
from pathlib import Path

MODALITIES = ("T1", "T1ce", "T2", "FLAIR")
DECATHLON_ORDER = ("FLAIR", "T1", "T1ce", "T2")
LABEL = "<label>"

_SPELLINGS = {
    "T1": r"t1[nw]?",
    "T1ce": r"t1w?[-_ ]?(?:c|ce|gd)",
    "T2": r"t2w?",
    "FLAIR": r"(?:t2w?[-_ ]?)?flair|t2f",
}
_LABEL_SPELLINGS = r"seg|segm|segmentation|labels?|gt|truth"
_ENDING = re.compile(r"\.(nii(\.gz)?|nrrd|mha)$", re.IGNORECASE)


def is_volume(name: str) -> bool:
    return bool(_ENDING.search(name))


def stem(path: Path) -> str:
    return _ENDING.sub("", path.name)


def case_key(name: str) -> str:
    """Equal for names that differ only in letter case and separators."""
    return re.sub(r"[-_ ]+", "_", name.casefold())


def modality_of(channel: str) -> str | None:
    """One of MODALITIES for any of its spellings, such as "T1ce" for "t1gd"."""
    return next((name for name, form in _SPELLINGS.items() if re.fullmatch(form, channel, re.I)), None)


def standard_name(channel: str) -> str:
    return modality_of(channel) or channel.casefold()


def split_role(name: str, channels: Sequence[str] = ()) -> tuple[str, str | None]:
    """Splits "ID_t1c" into the case and its role: a standard channel name, LABEL, or None."""
    forms = {standard_name(channel): re.escape(channel) for channel in channels}
    forms |= {**_SPELLINGS, LABEL: _LABEL_SPELLINGS}
    matches = (
        (match[1] or "", role)
        for role, form in forms.items()
        if (match := re.fullmatch(rf"(?:(.*?)[-_ .]+)??(?:{form})", name, re.I))
    )
    return min(matches, key=lambda found: len(found[0]), default=(name, None))


def listed(cases: Sequence[str], limit: int = 20) -> str:
    return ", ".join(cases[:limit]) + (f" and {len(cases) - limit} more" if len(cases) > limit else "")


def brats_case(name: str) -> dict[str, str] | None:
    """What the name of a BraTS case says: its year, its task and scan, or its number in the Decathlon."""
    name = name.lower().replace("_", "-")
    match = (
        re.match(r"brats-?(?P<year>20\d\d)?-(?P<task>gli|men|met|ssa|ped)-\d{5}-(?P<scan>\d{3})", name)
        or re.match(r"brats-?(?P<year>20\d\d)?-(?P<task>goat|men-rt)-\d{4}(?P<scan>)", name)
        or re.match(r"brats(?:20)?(?P<short_year>17|18|19|20|21)-", name)
        or re.fullmatch(r"brats-(?P<decathlon>\d{3})", name)
    )
    return match.groupdict("") if match else None


def patient_of(case: str) -> str:
    """A name shared by all scans of one patient."""
    key = case_key(case)
    # 2017 to 2019 republish the same patients under each year's prefix.
    if match := re.fullmatch(r"brats(?:20)?1[789]_(.+)_\d", key):
        return re.sub(r"^tcia\d+", "tcia", match[1])
    match = re.fullmatch(r"(.*\d{5})_\d{3}", key) or re.match(r"(sub_[^_]+)_ses_", key)
    return match[1] if match else key
