"""The findings as sentences: what was compared, what to bear in mind, and a methods paragraph."""

import math
from collections.abc import Callable, Sequence
from importlib.metadata import version

import numpy as np

from nnunet_gmln.comparison.findings import MEAN_OF_REGIONS, Findings, Row
from nnunet_gmln.comparison.report.tables import empty_masks, numbered_notes
from nnunet_gmln.comparison.rows import listed
from nnunet_gmln.comparison.statistics import RESAMPLES
from nnunet_gmln.comparison.verdicts import MIN_PATIENTS, Verdict
from nnunet_gmln.scans import names


def scope(findings: Findings) -> str:
    design = f", each scored by the fold that did not train on it ({listed(findings.folds)})" * bool(
        findings.folds
    )
    return f"{findings.dataset}: {_cases(findings)}{design}. Protocol: {findings.endpoint.protocol}."


def remarks(findings: Findings) -> list[str]:
    """What a reader of the main tables must know."""
    found = []
    if findings.problems:
        found.append(
            f"Cases that could not be scored: {len(findings.problems)} ({names.listed(sorted(findings.problems), 5)}). "
            "They are left out of every row. They may be the worst ones, so no verdict is given."
        )
    if hopeful := [row.name for row in findings.methods if _is_hopeful(row, findings)]:
        found.append(
            f"For {_and(hopeful)}, the interval excludes a loss of the margin, but there are too few patients to "
            "rule out rare, large failures that this sample missed."
        )
    for has_control, wording in (
        (False, "The difference of {} cannot be split into recipe and network: {}."),
        (True, "For {}, {}."),
    ):
        causes = {
            row.name: row.cause.remark
            for row in findings.methods
            if row.judgement and row.cause and bool(row.cause.control) == has_control
        }
        found += [wording.format(_and(alike), remark) for remark, alike in _by_value(causes).items()]
    return [*found, *numbered_notes(findings), *findings.notes]


def methods_paragraph(findings: Findings) -> str:
    parts = (_design, _training, _scoring, _statistics)
    return " ".join(sentence for part in parts for sentence in part(findings))


def _design(findings: Findings) -> list[str]:
    folds = findings.folds
    design = f"by cross-validation ({listed(folds)}) " if folds else ""
    low, high = (_millimetres(how(np.sort(findings.spacings), axis=0)) for how in (np.min, np.max))
    return [
        f"We evaluated {_and([row.name for row in findings.methods])} {design}on {_cases(findings)} from "
        f"{findings.dataset}, with voxels of {low if low == high else f'{low} to {high}'} mm."
    ]


def _training(findings: Findings) -> list[str]:
    def sentence(start: str, fact: Callable[[Row], str | None]) -> list[str]:
        values = _by_value({row.name: fact(row) for row in findings.methods})
        if [*values.values()] == [[row.name for row in findings.methods]]:
            return [f"{start} {next(iter(values))}."]
        each = [f"{value} for {_and(alike)}" for value, alike in values.items()]
        return [f"{start} {'; '.join(each)}."] if each else []

    def budget(row: Row) -> str | None:
        own = row.training
        return own.patch and (
            f"{own.steps or 'an unknown number of'} steps on batches of {own.batch} patches of {own.patch} voxels "
            f"at {own.spacing}"
        )

    found = [
        *sentence("Training took", budget),
        *sentence("The optimiser and its learning rate were", lambda row: row.training.optimiser),
        *sentence("The seeds were", lambda row: row.training.seeds),
        *sentence("Training used", lambda row: row.training.versions),
        *sentence("It ran on", lambda row: row.cost.device),
    ]
    if any(len(row.repeats) > 1 for row in findings.methods):
        found.append("Where a method had several runs, a case's score is its mean over them.")
    return found


def _scoring(findings: Findings) -> list[str]:
    protocol = findings.endpoint.protocol
    penalty = f"{protocol.penalty:.5g}" if protocol.penalty else "the image's diagonal in voxels"
    both = "was left out of the means" if protocol.one_to_one else "scored a Dice of 1 and an HD95 of 0"
    phrases = []
    for index, (name, _, counts) in enumerate(empty_masks(findings)):
        if own := [
            f"{count} {region}" for region, count in zip(protocol.regions, counts, strict=True) if count
        ]:
            phrases.append(f"{_and(own)} of {name if index else 'the references'}")
    listing = "; ".join(phrases)
    return [
        f"Masks were scored at their original resolution by the protocol {protocol}, with nnunet-gmln "
        f"{version('nnunet-gmln')}.",
        f"A region that was empty in both masks {both}; empty in one, it scored a Dice of 0 and an HD95 of {penalty}.",
        f"The empty masks were {listing}." if listing else "No mask was empty.",
    ]


def _statistics(findings: Findings) -> list[str]:
    endpoint = findings.endpoint
    if not (judged := [row for row in findings.methods if row.judgement]):
        return []
    column = endpoint.columns[endpoint.column]
    where = (
        f"averaged over {_and(list(endpoint.protocol.regions))}"
        if column == MEAN_OF_REGIONS
        else f"of {column}"
    )
    baselines = list(dict.fromkeys(row.against.name for row in judged if row.against))
    margin = f"{endpoint.margin:g} {endpoint.metric.unit.removesuffix('s' * (endpoint.margin == 1))}"
    found = [
        f"The primary endpoint was {endpoint.metric.name} {where}, paired with {' or '.join(baselines)} and with "
        "the patient as the unit.",
        f"Intervals are 95% expanded percentile intervals from {RESAMPLES:,} bootstrap resamples, and p is from a "
        "two-sided sign-flip test.",
        "A method is better if Gaffke's distribution-free one-sided 95% bound on its mean difference excludes any "
        f"loss, not worse if that bound excludes a loss of {margin}, and worse if the whole interval is a larger "
        f"loss than that; a verdict takes {MIN_PATIENTS} patients.",
    ]
    if len(judged) > 1:
        found.append(
            f"The {len(judged)} primary comparisons were corrected together, by Holm's method for p and for not "
            "worse, and by Bonferroni's for better."
        )
    found.append(
        "All other comparisons are secondary and uncorrected, and none counts variation between runs."
    )
    if any(row.kind == "postprocessed" for row in findings.rows):
        found.append(
            "Rows marked +pp were post-processed with thresholds that were fitted on the other folds."
        )
    return found


def _is_hopeful(row: Row, findings: Findings) -> bool:
    endpoint, judged = findings.endpoint, row.judgement
    if not judged or judged.verdict != Verdict.UNDECIDED or math.isnan(judged.least_gain):
        return False
    found = row.differences[endpoint.column]
    return min(endpoint.metric.sign * end for end in (found.low, found.high)) > -endpoint.margin


def _cases(findings: Findings) -> str:
    cases, patients = len(findings.patients), len(set(findings.patients.values()))
    return f"{cases:,} case{'s' * (cases > 1)} of {patients:,} patient{'s' * (patients > 1)}"


def _by_value(values: dict[str, str | None] | dict[str, str]) -> dict[str, list[str]]:
    return {
        value: [name for name in values if values[name] == value] for value in filter(None, values.values())
    }


def _and(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _millimetres(sizes: Sequence[float]) -> str:
    return "x".join(f"{size:.3g}" for size in sizes)
