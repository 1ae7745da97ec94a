"""Turns scores into rows, gives each its baseline, and tests the differences."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnunet_gmln.comparison.findings import Row
from nnunet_gmln.comparison.pairing import Budget
from nnunet_gmln.comparison.runs import Run
from nnunet_gmln.comparison.scorer import CANDIDATES, Fitter, Outcomes
from nnunet_gmln.comparison.statistics import holm, paired_differences
from nnunet_gmln.evaluation.metrics import Metric

POSTPROCESSED = " +pp"


def listed(folds: Sequence[int]) -> str:
    return f"fold{'s' * (len(folds) > 1)} {', '.join(map(str, sorted(folds)))}"


def choose_baselines(budgets: Mapping[Run, Budget], named: Run | None) -> dict[Run, Run | None]:
    """Stock with the run's own budget if there is one, else the stock that the most runs share a budget with."""

    def preference(run: Run) -> tuple[int, ...]:
        is_plain = run.folder.configuration_name == "3d_fullres" and run.network == "PlainConvUNet"
        return is_plain, list(budgets.values()).count(budgets[run]), len(run.folds)

    stocks = (
        [named] if named else sorted((r for r in budgets if r.contender == "stock"), key=preference)[::-1]
    )
    if not stocks:
        return dict.fromkeys(budgets)
    chosen = {run: next((s for s in stocks if budgets[s] == budgets[run]), stocks[0]) for run in budgets}
    return {run: stocks[0] if baseline is run else baseline for run, baseline in chosen.items()} | {
        stocks[0]: None
    }


def postprocessed(row: Row, outcomes: Mapping[str, Outcomes], metric: Metric) -> Row | None:
    """Each fold gets the thresholds that do best on the others. None if there are no others."""
    folds = sorted(set(row.folds.values()))
    if len(folds) < 2:
        return None
    fitter = Fitter(outcomes, metric)
    best = {fold: fitter.best_on([case for case in outcomes if row.folds[case] != fold]) for fold in folds}
    by_rule = {index: [fold for fold in folds if best[fold] == index] for index in best.values()}
    return replace(
        row,
        name=row.name + POSTPROCESSED,
        kind="postprocessed",
        scores={case: scores[best[row.folds[case]]] for case, scores in outcomes.items()},
        source="; ".join(
            f"{listed(members)}: {CANDIDATES[index] if index else 'unchanged'}"
            for index, members in by_rule.items()
        ),
        notes=list(row.notes),
        curves=(),
    )


def add_differences(rows: Sequence[Row], metric: Metric, patients: Mapping[str, str]) -> None:
    """A post-processed row meets the post-processed baseline, so that the gain is not credited to a network."""
    by_name = {row.name: row for row in rows}
    alike: dict[tuple[str, ...], list[tuple[Row, np.ndarray]]] = {}
    for row in rows:
        if row.kind == "postprocessed":
            fair = f"{row.against}{POSTPROCESSED}"
            own = row.name.removesuffix(POSTPROCESSED)
            row.against = fair if fair in by_name else own
        if row.against is None:
            continue
        baseline = by_name[row.against]
        cases = row.shared_cases(baseline)
        if not cases:
            row.notes.append(f"No finished fold in common with {baseline.name}, so there is no difference.")
            continue
        if not len(cases) == len(row.scores) == len(baseline.scores):
            shared = listed(list({row.folds[case] for case in cases}))
            row.notes.append(
                f"The difference is over {shared} only, while each mean is over that row's own folds."
            )
        alike.setdefault(tuple(cases), []).append(
            (row, row.values(metric, cases) - baseline.values(metric, cases))
        )

    for members, pairs in alike.items():  # rows with the same cases share one resampling
        found = iter(
            paired_differences(np.hstack([gaps for _, gaps in pairs]), [patients[c] for c in members])
        )
        for row, gaps in pairs:
            row.differences = [next(found) for _ in gaps.T]
    corrected = iter(holm([difference.p for row in rows for difference in row.differences]))
    for row in rows:
        row.differences = [replace(difference, p=next(corrected)) for difference in row.differences]
