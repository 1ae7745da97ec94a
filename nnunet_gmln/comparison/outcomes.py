"""Scores every run and ensemble, a case at a time, so that each reference is read once."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache as once
from functools import partial
from pathlib import Path

from nnunet_gmln.comparison.cache import Cache
from nnunet_gmln.comparison.ensembles import Ensemble
from nnunet_gmln.comparison.runs import Run
from nnunet_gmln.comparison.scorer import CANDIDATES, Outcomes, Scorer, by_candidate
from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.parallel import Progress, map_cases

Model = Run | Ensemble

_ERRORS_SHOWN = 10


def score_models(
    models: Sequence[Model],
    references: Mapping[str, Path],
    scorer: Scorer,
    cache: Cache,
    ensembles_folder: Path,
    workers: int | None = None,
    progress: Progress | None = None,
) -> dict[Model, dict[str, Outcomes]]:
    rules = (scorer.protocol, scorer.labels.table, scorer.record and CANDIDATES)
    digest = hashlib.sha256(repr(rules).encode()).hexdigest()[:12]
    folds = {model: {case: fold for fold, cases in model.folds.items() for case in cases} for model in models}

    def mask_of(model: Model, case: str) -> Path:
        fold = folds[model][case]
        if isinstance(model, Run):
            return model.file(fold, case)
        path, key = ensembles_folder / model.name / references[case].name, f"ensemble/{model.name}/{case}"
        if not path.is_file():
            cache.forget(key)
        cache.get(key, model.probability_files(fold, case), partial(model.write_mask, fold, case, path))
        return path

    def score_case(case: str) -> dict[Model, Outcomes]:
        reference = once(partial(scorer.labels.read, [references[case]]))

        def score(model: Model) -> Outcomes:
            path = mask_of(model, case)
            key = f"{digest}/{model.folder.path.name if isinstance(model, Run) else model.name}/{case}"
            return by_candidate(
                cache.get(key, [path, references[case]], lambda: scorer.score(path, reference()))
            )

        return {model: score(model) for model in models if case in folds[model]}

    cases = sorted(references)
    scored, errors = map_cases(score_case, cases, workers, progress)
    if errors:
        shown = "\n".join(map(str, errors[:_ERRORS_SHOWN]))
        raise InputError(f"{len(errors)} of {len(cases)} cases cannot be scored.\n{shown}")
    return {
        model: {case: found[model] for case, found in zip(cases, scored, strict=True) if model in found}
        for model in models
    }
