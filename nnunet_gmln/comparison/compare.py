"""Compares the cross-validations in a dataset's results folder."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from nnunet_gmln import workspace
from nnunet_gmln.brats.record import Record
from nnunet_gmln.brats.splits import FOLDS, patients_of, stored_splits
from nnunet_gmln.comparison import illustrations
from nnunet_gmln.comparison.cache import Cache
from nnunet_gmln.comparison.causes import cause_of
from nnunet_gmln.comparison.choices import Choices
from nnunet_gmln.comparison.costs import FoldCost, ensemble_cost, run_cost
from nnunet_gmln.comparison.ensembles import Ensemble, named_ensembles, usual_ensembles
from nnunet_gmln.comparison.findings import EdgeWeights, Endpoint, Findings, Repeat, Row, Training
from nnunet_gmln.comparison.methods import Method, find_methods, the_method
from nnunet_gmln.comparison.outcomes import MaskSet, Scored, score_all
from nnunet_gmln.comparison.pairing import (
    Budget,
    budget_of,
    check_folds_agree,
    choose_baselines,
    folds_by_case,
)
from nnunet_gmln.comparison.references import References
from nnunet_gmln.comparison.rows import POSTPROCESSED, add_differences, listed, rename
from nnunet_gmln.comparison.runs import Run
from nnunet_gmln.comparison.scorer import CANDIDATES, Fitter, Scorer
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.metrics import Metric
from nnunet_gmln.evaluation.pairing import Pair
from nnunet_gmln.evaluation.rules import Options, Rules
from nnunet_gmln.scans.parallel import Progress

__all__ = ["Choices", "Comparison"]


class Comparison:
    """Making one reads and checks the runs; `findings` does the work."""

    def __init__(self, dataset: str | int, choices: Choices, output: Path | None = None) -> None:
        self._choices = choices
        self._results = workspace.dataset_folder("nnUNet_results", dataset)
        self.output = output or self._results / "comparison"
        self._methods, idle = find_methods(self._results, choices.runs, choices.folds)
        self._runs = [run for method in self._methods for run in method.runs]
        self._notes = (
            [f"Left out, with no finished fold's validation masks: {', '.join(idle)}."] if idle else []
        )
        self._baseline = the_method(self._methods, choices.baseline) if choices.baseline else None
        self._folds = folds_by_case(self._runs)

        self._first = self._runs[0].folder
        self._data = References.of(self._first)
        self._references = {case: [self._data.label_file(case)] for case in self._folds}
        pairs = [Pair(case, files, files) for case, files in self._references.items()]
        rules = Rules.of(pairs, Options(protocol=choices.protocol, dataset_json=self._first.dataset_file))
        self._scorer = Scorer(rules, choices.postprocess)
        self._endpoint = Endpoint.of(rules.protocol, choices.metric, choices.region, choices.margin)
        self._examples = illustrations.chosen_cases(choices.examples, self._folds)

    def findings(self, progress: Progress | None = None) -> Findings:
        with Cache(self.output) as cache:
            for run in self._runs:
                check_folds_agree(run, cache)
            costs = {
                method: [FoldCost.of(fold, cache) for run in method.runs for fold in run.finished]
                for method in self._methods
            }
            budgets = {each: budget_of(each.first, [fold.steps for fold in costs[each]]) for each in costs}
            ensembles = self._ensembles(budgets)
            sets: dict[Method | Ensemble, dict[str, MaskSet]] = {
                method: {run.label: self._masks_of(run) for run in method.runs} for method in self._methods
            }
            sets |= {
                each: each.mask_sets(self._scorer, self.output / "ensembles", cache) for each in ensembles
            }
            everything = [masks for repeats in sets.values() for masks in repeats.values()]
            scored = score_all(everything, self._references, cache, self._choices.workers, progress)
            repeats = {
                model: [Repeat(label, scored.plain(masks)) for label, masks in own.items()]
                for model, own in sets.items()
            }
            trained = self._trained_rows(repeats, costs, budgets)
            edges = [self._edges(method.first, row, cache) for method, row in trained.items()]
            self._notes += self._data.notes(self._runs, cache)

        plain = trained | {each: self._ensemble_row(each, repeats[each], trained) for each in ensembles}
        rows = list(plain.values())
        if self._scorer.record:
            rows += self._postprocessed_rows({row: sets[model] for model, row in plain.items()}, scored)
            self._store_postprocessing(sets, scored)
        patients = patients_of(scored.spacings, self._first.dataset_json)
        rename(rows, self._choices.renames)
        add_differences(rows, self._endpoint, patients, is_complete=not scored.problems)
        self._note_shared_patients(patients)
        shown = {row: sets[method][method.first.label] for method, row in trained.items()}
        scans = self._data.scans if self._choices.scans else lambda _: {}
        return Findings(
            self._results.name,
            self._endpoint,
            rows,
            patients,
            list(scored.spacings.values()),
            self._notes,
            scored.problems,
            illustrations.label_names(self._scorer.rules),
            illustrations.examples(shown, self._endpoint, self._references, scans, self._examples),
            list(filter(None, edges)),
        )

    def _masks_of(self, run: Run) -> MaskSet:
        return MaskSet(run.name, self._scorer, run.cases, lambda case: [run.file(case)])

    def _ensembles(self, budgets: Mapping[Method, Budget]) -> list[Ensemble]:
        if self._choices.ensembles is not None:
            return named_ensembles(self._methods, self._choices.ensembles)
        obstacles = {ensemble: ensemble.obstacle() for ensemble in usual_ensembles(budgets)}
        self._notes += [f"No ensemble {each.name}: {why}." for each, why in obstacles.items() if why]
        return [ensemble for ensemble, why in obstacles.items() if not why]

    def _edges(self, run: Run, row: Row, cache: Cache) -> EdgeWeights | None:
        try:
            return illustrations.edge_weights(run, row, self._data.preprocessed, cache)
        except (InputError, OSError) as error:
            self._notes.append(f"The weights between modalities of {run.name} are not shown: {error}")
            return None

    def _trained_rows(
        self,
        repeats: Mapping[Method | Ensemble, Sequence[Repeat]],
        costs: Mapping[Method, Sequence[FoldCost]],
        budgets: Mapping[Method, Budget],
    ) -> dict[Method, Row]:
        every_fold = [fold for folds in costs.values() for fold in folds]
        measured = all(any(fold.measured_seconds for fold in folds) for folds in costs.values())
        if not measured and any(fold.logged_seconds for fold in every_fold):
            self._notes.append(
                "Time a case is from nnU-Net's logs, and includes waiting for masks to be written."
            )
        if len({fold.device for fold in every_fold} - {None}) > 1:
            self._notes.append(
                "The folds ran on different devices, so their times and memory do not compare."
            )
        rows = {
            method: Row(
                method.name,
                "method",
                repeats[method],
                "; ".join(run.source for run in method.runs),
                self._folds_of(repeats[method]),
                run_cost(folds, measured=measured),
                Training(**asdict(budgets[method]), **method.described()),
                [fold.curve for fold in folds if fold.curve],
                notes=self._notes_on(method, folds, budgets[method]),
                is_doubtful=any(fold.cautions for fold in folds),
            )
            for method, folds in costs.items()
        }
        baselines = choose_baselines(budgets, self._baseline)
        if not baselines and len(rows) > 1:
            self._notes.append("There is no stock nnU-Net to compare with. --baseline names another run.")
        for method, baseline in baselines.items():
            row = rows[method]
            row.against, row.cause = rows[baseline], cause_of(method, baseline, rows, budgets)
            if unequal := budgets[method].differences(budgets[baseline]):
                row.notes.append(f"Budget unlike its baseline's: {'; '.join(unequal)}.")
        return rows

    def _folds_of(self, repeats: Sequence[Repeat]) -> dict[str, int]:
        return {case: self._folds[case] for repeat in repeats for case in repeat.scores}

    def _notes_on(self, method: Method, folds: Sequence[FoldCost], budget: Budget) -> list[str]:
        count = len(stored_splits(self._data.preprocessed, self._data.raw) or range(FOLDS))
        expected, notes = set(self._choices.folds or range(count)), []
        for run in method.runs:
            if unfinished := sorted(expected - run.folds.keys()):
                notes.append(
                    f"Unfinished: {listed(unfinished)}{f' of {run.label}' * (len(method.runs) > 1)}."
                )
        if len({fold.steps for fold in folds} - {None}) > 1:
            notes.append(f"The folds have unequal budgets: {budget.steps} steps.")
        notes += [f"{caution}, so no verdict rests on it." for fold in folds for caution in fold.cautions]
        if origin := method.first.recipe.get("pretrained"):
            leak = " It may have seen these cases, which flatters it." * (
                origin["dataset"] == self._results.name
            )
            notes.append(
                f"Fine-tuned from a model of {origin['dataset']}, whose steps are not counted.{leak}"
            )
        return notes

    def _ensemble_row(self, ensemble: Ensemble, repeats: Sequence[Repeat], rows: Mapping[Method, Row]) -> Row:
        members = [rows[member] for member in ensemble.members]
        return Row(
            ensemble.name,
            "ensemble",
            repeats,
            "the mean of its members' probabilities",
            self._folds_of(repeats),
            ensemble_cost([member.cost for member in members]),
            made_of=members,
            notes=list(dict.fromkeys(note for member in members for note in member.notes)),
            against=next((member.against for member in reversed(members) if member.against), None),
        )

    def _postprocessed_rows(self, sets: Mapping[Row, Mapping[str, MaskSet]], scored: Scored) -> list[Row]:
        """Each meets the post-processed baseline, so that the gain is not credited to a network."""
        rows = {}
        for row, own in sets.items():
            repeats, rules = [], []
            for label, masks in own.items():
                outcomes = scored.outcomes[masks]
                if best := Fitter(outcomes, self._endpoint.metric).by_fold(self._folds):
                    repeats.append(
                        Repeat(
                            label, {case: each[best[self._folds[case]]] for case, each in outcomes.items()}
                        )
                    )
                    rules += _describe_rules(best, f"{label}, " * (len(own) > 1))
            if repeats:
                name, folds = row.name + POSTPROCESSED, self._folds_of(repeats)
                rows[row] = Row(
                    name, "postprocessed", repeats, "; ".join(rules), folds, row.cost, made_of=[row]
                )
        for row, processed in rows.items():
            processed.against = rows.get(row.against, row) if row.against else row
            processed.notes = list(row.notes)
        return list(rows.values())

    def _store_postprocessing(
        self, sets: Mapping[Method | Ensemble, Mapping[str, MaskSet]], scored: Scored
    ) -> None:
        """Only from the default view of the data, so that looking at it otherwise never changes a model."""
        record, protocol = Record.of(self._first.dataset_json), self._endpoint.protocol
        if not record or self._choices.folds or scored.problems or protocol.name != record.edition.protocol:
            return
        for method in self._methods:
            for run in method.runs:
                outcomes = scored.outcomes[sets[method][run.label]]
                rule = CANDIDATES[Fitter(outcomes, Metric.of(protocol)).best_on(list(outcomes))]
                try:
                    run.folder.write_postprocessing(rule.to_json())
                except OSError as error:
                    self._notes.append(
                        f"The thresholds of {run.name} were not stored for predict: {error.strerror}."
                    )

    def _note_shared_patients(self, patients: Mapping[str, str]) -> None:
        folds: dict[str, set[int]] = {}
        for case, patient in patients.items():
            folds.setdefault(patient, set()).add(self._folds[case])
        if split := sum(len(own) > 1 for own in folds.values()):
            self._notes.append(
                f"Patients with scans in several folds: {split}. That flatters every run's scores."
            )


def _describe_rules(best: Mapping[int, int], prefix: str) -> list[str]:
    by_rule = {index: [fold for fold in best if best[fold] == index] for index in best.values()}
    return [
        f"{prefix}{listed(folds)}: {CANDIDATES[index] if index else 'unchanged'}"
        for index, folds in by_rule.items()
    ]
