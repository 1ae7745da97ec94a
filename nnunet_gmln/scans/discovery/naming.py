"""Gives each group a name of its own, taking in folders where names repeat."""

from collections import Counter
from collections.abc import Sequence

from nnunet_gmln.scans import names
from nnunet_gmln.scans.discovery.grouping import Group, split
from nnunet_gmln.scans.discovery.roles import Scope
from nnunet_gmln.scans.names import case_key, has_digit
from nnunet_gmln.scans.patients import is_visit, patient_name


def name_groups(groups: Sequence[Group]) -> list[tuple[str, str | None]]:
    """For each group a distinct name that is safe as a file's, and its patient where folders tell that."""
    _drop_shared_prefixes(groups)
    above = [_folders_above(group) for group in groups]
    depths: Counter[Scope] = Counter()  # Cases that lie side by side are named alike.
    while True:
        taken = [
            () if names.brats_case(group.name) else folders[len(folders) - depths[folders] :]
            for group, folders in zip(groups, above, strict=True)
        ]
        named = [_extended(group.name, folders) for group, folders in zip(groups, taken, strict=True)]
        counts = Counter(map(case_key, named))
        deeper = {
            folders
            for name, folders in zip(named, above, strict=True)
            if counts[case_key(name)] > 1 and depths[folders] < len(folders)
        }
        if not deeper:
            break
        depths.update(deeper)
    distinct, patients = _distinct(named), list(map(_patient, groups, taken))
    # A case within another's own folder is some tool's output for that person.
    owners = {
        group.scope: patient or patient_name(name)
        for group, name, patient in zip(groups, distinct, patients, strict=True)
        if not group.own_name and group.scope[1:]
    }
    for index, group in enumerate(groups):
        above_it = (group.scope[:end] for end in range(2, len(group.scope)))
        patients[index] = next(filter(None, map(owners.get, above_it)), patients[index])
    return list(zip(distinct, patients, strict=True))


def _drop_shared_prefixes(groups: Sequence[Group]) -> None:
    """A word such as `scan` in `scan_t1`, found in one case's folder after another, names none of them."""
    in_scope = Counter(group.scope for group in groups)
    for alike in split(groups, lambda group: case_key(group.own_name)):
        if len(alike) > 1 and not has_digit(alike[0].own_name):
            for group in alike:
                is_folder = case_key(group.own_name) in map(case_key, group.scope)
                if in_scope[group.scope] == 1 and not is_folder and not is_visit(group.scope[-1], of=""):
                    group.own_name = ""


def _folders_above(group: Group) -> Scope:
    """Those below the root, without the last ones if the name has them already."""
    folders, key = group.scope[1:], f"_{case_key(group.name)}_"
    while folders and f"_{case_key(folders[-1])}_" in key:
        folders = folders[:-1]
    return folders


def _extended(name: str, folders: Scope) -> str:
    places = [folder for folder in folders if not is_visit(folder) and case_key(folder) != case_key(name)]
    return names.joined(*places, name, *filter(is_visit, folders))


def _patient(group: Group, taken: Scope) -> str | None:
    if not taken:
        return group.patient
    if case_key(group.name) in map(case_key, group.scope[: -len(taken)]):  # p01/first/p01_t1
        return group.name
    is_occasion = is_visit(group.name) or (not has_digit(group.name) and has_digit(taken[-1]))
    if is_occasion and not group.own_name:  # smith/scan1/t1, p01/first/t1
        return names.joined(*taken)
    return None


def _distinct(named: Sequence[str]) -> list[str]:
    safe = list(map(names.safe_name, named))
    reserved, counts, distinct = set(map(case_key, safe)), Counter[str](), []
    for name in safe:
        key = case_key(name)
        counts[key] += 1
        while counts[key] > 1 and f"{key}_({counts[key]})" in reserved:
            counts[key] += 1
        distinct.append(f"{name}_({counts[key]})" if counts[key] > 1 else name)
    return distinct
