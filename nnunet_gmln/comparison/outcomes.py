"""Scores every set of masks, a case at a time, so that each reference is read once."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache as once
from functools import partial
from pathlib import Path
from typing import Any

from nnunet_gmln.comparison.cache import Cache
from nnunet_gmln.comparison.scorer import Outcomes, Scorer, by_candidate
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.folders import describe_problems, problems_by_case
from nnunet_gmln.evaluation.reading import sidecar_of
from nnunet_gmln.evaluation.rules import blamed_on
from nnunet_gmln.evaluation.scoring import Scores
from nnunet_gmln.scans.parallel import Progress, map_cases


@dataclass(frozen=True, eq=False)
class MaskSet:
    """The masks of one run, ensemble or folder."""

    name: str
    scorer: Scorer
    cases: Collection[str]
    files: Callable[[str], Sequence[Path]]  # of a case; it may have to write them


@dataclass(frozen=True)
class Scored:
    outcomes: Mapping[MaskSet, Mapping[str, Outcomes]]  # by case
    spacings: Mapping[str, Sequence[float]]  # by case
    problems: Mapping[str, str]  # by case; such a case is left out of every set, which keeps them paired

    def plain(self, masks: MaskSet) -> dict[str, Scores]:
        return {case: by_rule[0] for case, by_rule in self.outcomes[masks].items()}


def score_all(
    sets: Sequence[MaskSet],
    references: Mapping[str, Sequence[Path]],
    cache: Cache,
    workers: int | None = None,
    progress: Progress | None = None,
    problems: Mapping[str, str] | None = None,
) -> Scored:
    """`problems` are those of further cases, which are known beforehand."""
    digests = {each: hashlib.sha256(each.scorer.identity.encode()).hexdigest()[:12] for each in sets}

    def score_case(case: str) -> tuple[str, dict[MaskSet, dict[str, Any]]]:
        reference = once(partial(sets[0].scorer.rules.reference.read, references[case]))

        def score(masks: MaskSet) -> dict[str, Any]:
            files = masks.files(case)
            inputs = [*files, *references[case], *filter(None, [sidecar_of(files[0])])]
            return cache.get(
                f"{digests[masks]}/{files[0]}", inputs, lambda: masks.scorer.score(files, reference())
            )

        with blamed_on(case):
            return case, {masks: score(masks) for masks in sets if case in masks.cases}

    results, errors = map_cases(score_case, sorted(references), workers, progress)
    problems = {**problems_by_case(errors), **(problems or {})}
    by_set = {masks: {case: found[masks] for case, found in results if masks in found} for masks in sets}
    if not all(by_set.values()):
        raise InputError(describe_problems(problems, len(results)))
    for masks, by_case in by_set.items():
        _check_labels(masks, by_case.values())
    return Scored(
        {
            masks: {case: by_candidate(each) for case, each in by_case.items()}
            for masks, by_case in by_set.items()
        },
        {case: next(iter(found.values()))["spacing"] for case, found in results},
        problems,
    )


def _check_labels(masks: MaskSet, scored: Collection[Mapping[str, Any]]) -> None:
    cases = [
        (Counter({(true, said): count for true, said, count in each["confusion"]}), each["noted"])
        for each in scored
    ]
    try:
        masks.scorer.rules.check_labels(cases)
    except InputError as error:
        hint = f"--prediction-edition {masks.name}=EDITION holds for those masks alone."
        raise InputError(f"{masks.name}: {error} {hint}") from None
