"""What the name of a file or a case says."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from nnunet_gmln.scans.vocabulary import MODALITY_SPELLINGS, Kind, Word, kind_of, words_of

MODALITIES = ("T1", "T1ce", "T2", "FLAIR")
DECATHLON_ORDER = ("FLAIR", "T1", "T1ce", "T2")
LABEL = "<label>"

_ENDING = re.compile(r"\.(nii(\.gz)?|nrrd|mha)$", re.IGNORECASE)
_BIDS = re.compile(r"(sub-[a-z\d]+(?:_ses-[a-z\d]+)?+)((?:_[a-z]+-[a-z\d+]+)+)(_[a-z\d]+)", re.IGNORECASE)
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$|^(?=(?:con|prn|aux|nul|(?:com|lpt)\d)$)', re.I)
_MAX_NAME_BYTES = 200  # File systems allow 255, and endings are added.
_MAX_WORDS_IN_A_CHANNEL = 5


@dataclass(frozen=True)
class Parsed:
    """A name such as `ID_brain_t1_bias_07`: a head, a role amid known words, and a tail of unknown ones."""

    head: str
    role: str | None = None  # a standard channel name, LABEL, or None
    words: frozenset[str] = frozenset()  # the known ones, in lower case
    tail: str = ""
    anchor: str = ""  # the word that tells what the file is; it may rule the file out, as "mask" does

    @property
    def kinds(self) -> set[Kind | None]:
        return set(map(kind_of, self.words))


def is_volume(name: str) -> bool:
    return bool(_ENDING.search(name))


def stem(path: Path) -> str:
    return _ENDING.sub("", path.name)


def given_stem(path: Path) -> str:
    """Some archives unpack `ID-t1c.nii.gz` into a folder `ID-t1c.nii`, around a file of another name."""
    return stem(path.parent if is_volume(path.parent.name) else path)


def case_key(name: str) -> str:
    """Equal for names that differ only in letter case and separators."""
    return re.sub(r"[-_ ]+", "_", name.casefold())


def joined(*parts: str) -> str:
    return "_".join(filter(None, parts))


def has_digit(name: str) -> bool:
    return any(map(str.isdigit, name))


def safe_name(name: str) -> str:
    """The nearest name that makes one visible file on any system."""
    return _UNSAFE.sub("_", name.encode(errors="replace")[-_MAX_NAME_BYTES:].decode(errors="ignore"))


@lru_cache(maxsize=4096)
def modality_of(channel: str) -> str | None:
    """One of MODALITIES for any of its spellings, such as "T1ce" for "t1gd"."""
    return next((name for name, form in MODALITY_SPELLINGS.items() if form.fullmatch(channel)), None)


def standard_name(channel: str) -> str:
    return modality_of(channel) or channel.casefold()


def parse(name: str, channels: Sequence[str] = (), literal: Collection[str] = ()) -> Parsed:
    """Reads a name around the last word that tells a role. Words in `literal` count as unknown."""
    name = _without_bids_entities(name)
    words = [replace(word, kind=None) if word.text in literal else word for word in words_of(name)]
    own = {case_key(channel): standard_name(channel) for channel in channels}
    if not (found := _last_anchor(name, words, own)):
        return Parsed(name, words=frozenset(word.text for word in words if word.kind))
    first, last, channel = found
    start = first
    while start and words[start - 1].kind and len(words[start - 1].text) > 1:  # A letter may be a name.
        start -= 1
    around = words[start:first] + words[last + 1 :] if channel else words[start:]
    known = frozenset(word.text for word in around if word.kind)
    return Parsed(
        name[: words[start - 1].end] if start else "",
        role_of(channel, set(map(kind_of, known))),
        known,
        _unknown_part(name, words[last + 1 :]),
        channel or words[last].text,
    )


def role_of(channel: str | None, kinds: Collection[Kind | None]) -> str | None:
    """What a file is, from the channel that it names and the kinds of the words around that."""
    if Kind.DERIVED in kinds:
        return None
    if Kind.LABEL in kinds or Kind.MASK in kinds:
        if Kind.TUMOUR in kinds:
            return LABEL
        return LABEL if Kind.LABEL in kinds and not {Kind.BRAIN, Kind.ANATOMY} & set(kinds) else None
    if Kind.MODALITY in kinds:  # a difference of two scans, or a "T1 FLAIR"
        return None
    return "T1ce" if channel == "T1" and Kind.CONTRAST in kinds and Kind.NEGATION not in kinds else channel


def split_role(name: str) -> tuple[str, str | None]:
    """Splits "ID_t1c" into the case and its role, if the name ends in one."""
    parsed = parse(name)
    return (parsed.head, parsed.role) if parsed.role and not parsed.tail else (name, None)


def _without_bids_entities(name: str) -> str:
    """Moves the values of BIDS's key-value pairs behind the role, where other names have such words."""
    if not (match := _BIDS.fullmatch(name)):
        return name
    values = []
    for key, value in re.findall(r"_(\w+?)-([^_]+)", match[2]):
        if key.lower() == "ce":
            values += ["ce", value * (kind_of(value.lower()) is Kind.NEGATION)]
        elif key.lower() in ("desc", "label", "seg", "acq", "rec"):
            values += [word.text for word in words_of(value) if word.kind]
        elif key.lower() == "space":
            values.append("registered")
    return joined(match[1] + match[3], *values)


def _last_anchor(name: str, words: Sequence[Word], own: dict[str, str]) -> tuple[int, int, str | None] | None:
    """Its first and last word, and the channel that it names, if it names one."""
    for last in reversed(range(len(words))):
        for first in range(max(0, last + 1 - _MAX_WORDS_IN_A_CHANNEL), last + 1):
            text = name[words[first].start : words[last].end]
            if channel := modality_of(text) or own.get(case_key(text)):
                return first, last, channel
        if words[last].kind in (Kind.LABEL, Kind.MASK):
            return last, last, None
    return None


def _unknown_part(name: str, words: Sequence[Word]) -> str:
    unknown = [word for word in words if not word.kind]
    return name[unknown[0].start : unknown[-1].end] if unknown else ""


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
