"""Chooses among a case's files for one role. Equally good ones all stay, for the reader to compare."""

import filecmp
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from nnunet_gmln.scans.discovery.grouping import split
from nnunet_gmln.scans.discovery.roles import Finding
from nnunet_gmln.scans.names import LABEL
from nnunet_gmln.scans.vocabulary import Kind, kind_of

_STRIPPED = {Kind.BRAIN, Kind.STRIPPED}
_WITH_SKULL = {Kind.UNSTRIPPED, Kind.ANATOMY}
_VERSION = {*_STRIPPED, *_WITH_SKULL, Kind.PROCESSED, Kind.CORRECTED}


def choose(findings: Sequence[Finding]) -> list[Finding]:
    """Scans of the most complete version, stripped rather than not, and as little processed as there are."""
    scans = [finding for finding in findings if finding.role not in (LABEL, None)]
    channels_in = Counter(version for version, _ in {(_version(scan), scan.role) for scan in scans})

    def rank(scan: Finding) -> tuple[int, ...]:
        kinds = [kind_of(word) for word in _version(scan)]
        skull = 1 if _STRIPPED & set(kinds) else -1 if _WITH_SKULL & set(kinds) else 0
        return channels_in[_version(scan)], skull, -kinds.count(Kind.PROCESSED) - kinds.count(Kind.CORRECTED)

    chosen = [best for alike in split(scans, lambda scan: scan.role) for best in _best(alike, rank)]
    return chosen + _best([finding for finding in findings if finding.role == LABEL], _label_rank)


def _version(scan: Finding) -> frozenset[str]:
    return frozenset(word for word in scan.words if kind_of(word) in _VERSION)


def _label_rank(label: Finding) -> tuple[bool, ...]:
    kinds = set(map(kind_of, label.words))
    return (
        Kind.CORRECTED in kinds,
        Kind.AUTOMATIC not in kinds,
        not label.tail and not kinds & {Kind.MODALITY, Kind.MASK, Kind.PROCESSED},
    )


def _best(findings: Sequence[Finding], rank: Callable[[Finding], Any]) -> list[Finding]:
    top = max(map(rank, findings), default=None)
    # Of two copies, the one in a folder of its own is kept.
    best = sorted((each for each in findings if rank(each) == top), key=lambda each: -len(each.scope))
    return best[:1] + [other for other in best[1:] if not _is_copy(other, best[0])]


def _is_copy(one: Finding, other: Finding) -> bool:
    first, second = one.source.path, other.source.path
    try:
        return (
            not one.source.series and first.name == second.name and filecmp.cmp(first, second, shallow=False)
        )
    except OSError:
        return False
