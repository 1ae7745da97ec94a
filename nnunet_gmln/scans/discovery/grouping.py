"""Gathers findings into cases. Where in doubt, files stay apart: half a case is refused, a mixed one is not."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nnunet_gmln.scans import names
from nnunet_gmln.scans.discovery.roles import Finding, Scope
from nnunet_gmln.scans.names import LABEL, case_key, has_digit
from nnunet_gmln.scans.patients import is_visit, patient_name


@dataclass
class Group:
    scope: Scope
    own_name: str  # what the files call the case; empty if only folders name it
    findings: list[Finding] = field(default_factory=list)
    patient: str | None = None

    def __post_init__(self) -> None:
        if (
            is_visit(self.own_name, of=self.scope[-1] if self.scope[1:] else "")
            and not self.own_name.isdigit()
        ):
            self.scope, self.own_name = (*self.scope, self.own_name), ""  # p01/preop_t1 is p01/preop/t1.

    @property
    def name(self) -> str:
        """Before it is told apart from others. A visit's folder is named after its patient's too."""
        if self.own_name:
            return self.own_name
        start = len(self.scope) - 1
        while start and is_visit(self.scope[start], of=self.scope[start - 1] if start > 1 else ""):
            start -= 1
        return names.joined(*self.scope[start:])

    @property
    def roles(self) -> set[str | int | None]:
        return _roles(self.findings)


def split[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return list(parts.values())


def group_findings(findings: Sequence[Finding]) -> list[Group]:
    scans = [finding for finding in findings if finding.role != LABEL and not finding.source.series]
    groups = [
        group
        for neighbours in split(scans, lambda finding: finding.scope)
        for alike in split(_without_series_numbers(neighbours), lambda finding: case_key(finding.head))
        for group in _split_by_tail(alike)
    ]
    groups += _groups_of_series([finding for finding in findings if finding.source.series], groups)
    _prefer_brats_folders(groups)
    groups = [
        merged for alike in split(groups, lambda group: case_key(group.name)) for merged in _merge(alike)
    ]
    return groups + _attach_labels([finding for finding in findings if finding.role == LABEL], groups)


def _without_series_numbers(findings: Sequence[Finding]) -> Sequence[Finding]:
    """Converters put a series' number first (`5_t1`, `7_t2`), where no two files of a folder share it."""
    numbers = {finding.head for finding in findings if re.fullmatch(r"\d{1,4}", finding.head)}
    if len(numbers) == len(findings) < 2 * len(roles := {each.role for each in findings}) and len(roles) > 2:
        return [replace(finding, head="", tail="") for finding in findings]
    return findings


def _split_by_tail(findings: Sequence[Finding]) -> list[Group]:
    """Unknown words behind the role name a case (`t1_p01`), or only describe a file (`t1_series5`)."""
    scope, head = findings[0].scope, Counter(finding.head for finding in findings).most_common(1)[0][0]
    plain = [finding for finding in findings if not finding.tail]
    plain_roles, tailed = _roles(plain), {}
    for alike in split((finding for finding in findings if finding.tail), lambda each: case_key(each.tail)):
        tail, roles = alike[0].tail, _roles(alike)
        if roles <= plain_roles and not is_visit(tail) and (len(roles) == 1 or not has_digit(tail)):
            plain += [replace(finding, words=finding.words | {"processed"}) for finding in alike]
        else:
            tailed[tail] = alike
    if not _tails_name_cases(tailed, plain):
        return [Group(scope, head, plain + [finding for alike in tailed.values() for finding in alike])]
    groups = [Group(scope, head, plain)] if plain else []
    for tail, alike in tailed.items():
        head_is_patient = has_digit(head) and (plain or not has_digit(tail))
        groups.append(
            Group(scope, names.joined(head, tail), alike, patient_name(head) if head_is_patient else None)
        )
    return groups


def _tails_name_cases(tailed: Mapping[str, Sequence[Finding]], plain: Sequence[Finding]) -> bool:
    if any(map(is_visit, tailed)):
        return True
    if len(tailed) == 1 and not plain:
        return has_digit(*tailed)
    roles = list(map(_roles, tailed.values()))
    return any(len(shared) > 1 for shared in roles) or len(_roles(plain).union(*roles)) == 1


def _roles(findings: Iterable[Finding]) -> set[str | int | None]:
    return {finding.role for finding in findings}


def _groups_of_series(findings: Sequence[Finding], converted: Sequence[Group]) -> list[Group]:
    """Series that lie with a case's image files, or under its name, are taken for what those were made from."""
    converted = [group for group in converted if group.roles != {None}]
    in_scope, known = (
        Counter(group.scope for group in converted),
        {case_key(group.name) for group in converted},
    )
    groups = []
    for alike in split(findings, lambda finding: finding.scope):
        group = Group(scope := alike[0].scope, "", alike)
        lies_with_one = any(in_scope[scope[:end]] == 1 for end in range(1, len(scope) + 1))
        if not lies_with_one and known.isdisjoint(map(case_key, (group.name, *scope[1:]))):
            groups += _split_by_examination(group)
    return groups


def _split_by_examination(group: Group) -> list[Group]:
    """DICOM headers tell the people, and the days, that share a folder."""
    series = [(finding, finding.source.series) for finding in group.findings if finding.source.series]
    people = split(series, lambda pair: pair[1].person)
    if len({(each.person, each.day) for _, each in series}) < 2:
        return [group]
    parts = []
    for number, person in enumerate(people, start=1):
        patient = names.joined(group.name, f"person{number}" * (len(people) > 1))
        days = sorted(split(person, lambda pair: pair[1].day), key=lambda pairs: pairs[0][1].day)
        for visit, day in enumerate(days, start=1):
            name = names.joined(patient, f"visit{visit}" * (len(days) > 1))
            parts.append(Group(group.scope, name, [finding for finding, _ in day], patient))
    return parts


def _prefer_brats_folders(groups: Sequence[Group]) -> None:
    """A folder named as a BraTS case names the one case in it, unless the files do so themselves."""
    for group, *others in split(groups, lambda group: group.scope):
        folder = group.scope[-1]
        if (
            not others
            and names.brats_case(folder)
            and folder[-1].isdigit()
            and not names.brats_case(group.name)
        ):
            group.own_name = ""


def _merge(alike: Sequence[Group]) -> Sequence[Group]:
    """Equal names in several folders are one case only if BraTS gave the name, or each holds one channel."""
    roles = [role for group in alike for role in group.roles]
    spread = len(roles) == len(set(roles)) == len(alike) and all(has_digit(group.own_name) for group in alike)
    return [_united(alike)] if spread or names.brats_case(alike[0].name) else alike


def _united(groups: Sequence[Group]) -> Group:
    return replace(groups[0], findings=[finding for group in groups for finding in group.findings])


def _attach_labels(labels: Sequence[Finding], groups: Sequence[Group]) -> list[Group]:
    """Gives each label to its case, and returns groups of those that have none."""
    by_name = {case_key(alike[0].name): alike for alike in split(groups, lambda group: case_key(group.name))}
    by_place = {(group.scope, case_key(group.name)): group for group in groups}
    branches_with_scans = {group.scope[:2] for group in groups}
    unnamed = []
    for label in labels:
        for shortened, key in enumerate(map(case_key, _possible_names(label))):
            owner = by_place.get((label.scope, key))
            if owner := owner or _nearest(by_name.get(key, ()), label, branches_with_scans):
                # Only words that the case's name lacks remain as a tail.
                owner.findings.append(replace(label, tail=(label.tail or label.head) if shortened else ""))
                break
        else:
            unnamed.append(label)
    return _adopt_labels(unnamed, groups)


def _adopt_labels(labels: Sequence[Finding], groups: Sequence[Group]) -> list[Group]:
    """In one case's own folder, a label that does not name another case is this one's, if it has none."""
    by_scope = {alike[0].scope: alike for alike in split(groups, lambda group: group.scope)}
    labelled = {group.scope for group in groups if LABEL in group.roles}
    strays = []
    for label in labels:
        neighbours = by_scope.get(label.scope, ())
        stray = Group(label.scope, names.joined(label.head, label.tail), [replace(label, tail="")])
        if len(neighbours) != 1 or _names_another_case(stray.name, neighbours[0].name):
            strays.append(stray)
        elif label.scope not in labelled:
            neighbours[0].findings.append(label)
    places = split(
        strays, lambda group: (case_key(group.name), not names.brats_case(group.name) and group.scope)
    )
    return list(map(_united, places))


def _possible_names(label: Finding) -> Iterator[str]:
    """Its full name, and then that name less each last word that cannot mean another case."""
    name = names.joined(label.head, label.tail)
    yield Group(label.scope, name).name
    while match := re.fullmatch(r"(.+?)[-_ .]+([^\W\d_]{2,}\d?)", name):
        if is_visit(match[2]):
            return
        yield (name := match[1])
    if label.head and label.tail and not is_visit(label.tail):
        yield label.head


def _nearest(groups: Sequence[Group], label: Finding, branches_with_scans: Collection[Scope]) -> Group | None:
    """Of the cases of one name, that whose folders are most like the label's. `a/001` is not `b/001`."""
    folders = set(label.scope)
    identifies = has_digit(label.head) and label.scope[:2] not in branches_with_scans
    groups = [
        group
        for group in groups
        if identifies
        or names.brats_case(group.name)
        or folders <= set(group.scope)
        or folders >= set(group.scope)
    ]
    likeness = [len(folders.intersection(group.scope)) for group in groups]
    return groups[likeness.index(max(likeness))] if likeness.count(max(likeness, default=0)) == 1 else None


def _names_another_case(name: str, owner: str) -> bool:
    name, owner = case_key(name), case_key(owner)
    if name == owner:
        return False
    if name.startswith(f"{owner}_"):
        return True
    return bool(names.brats_case(name)) or re.sub(r"\d+", "", name) == re.sub(r"\d+", "", owner)
