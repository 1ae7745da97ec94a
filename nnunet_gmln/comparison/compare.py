"""From a dataset's results folder to findings, and from those to files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_gmln import workspace
from nnunet_gmln.brats.record import Record
from nnunet_gmln.brats.splits import FOLDS, patients_of, stored_splits
from nnunet_gmln.comparison import illustrations
from nnunet_gmln.comparison.cache import Cache
from nnunet_gmln.comparison.costs import FoldCost, ensemble_cost, run_cost
from nnunet_gmln.comparison.ensembles import Ensemble, named_ensembles, usual_ensembles
from nnunet_gmln.comparison.findings import EdgeWeights, Findings, Row
from nnunet_gmln.comparison.outcomes import Model, score_models
from nnunet_gmln.comparison.pairing import Budget, budget_of, folds_by_case
from nnunet_gmln.comparison.rows import add_differences, choose_baselines, listed, postprocessed
from nnunet_gmln.comparison.runs import Run, find_runs, the_run
from nnunet_gmln.comparison.scorer import CANDIDATES, Fitter, Outcomes, Scorer
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.metrics import Metric
from nnunet_gmln.evaluation.pairing import Pair
from nnunet_gmln.files import write_text
from nnunet_gmln.scans.parallel import Progress


@dataclass(frozen=True)
class Choices:
    """The options of `nnunet-gmln compare`."""

    runs: Sequence[str] | None = None
    baseline: str | None = None
    folds: Sequence[int] | None = None
    protocol: str | None = None
    metric: str | None = None
    margin: float = 1.0
    ensembles: Sequence[str] | None = None  # None for the usual ones
    postprocess: bool = True
    scans: bool = True
    workers: int | None = None


class Comparison:
    """Making one reads and checks the runs; `findings` does the work."""

    def __init__(self, dataset: str | int, choices: Choices, output: Path | None = None) -> None:
        self._choices = choices
        self._results = workspace.dataset_folder("nnUNet_results", dataset)
        self.output = output or self._results / "comparison"
        if self.output.exists() and not self.output.is_dir():
            raise InputError(f"--output takes a folder, and {self.output} is a file.")
        self._raw, self._preprocessed = (
            workspace.optional_dataset_folder(root, self._results.name) for root in workspace.FOLDERS[:2]
        )
        self._runs, idle = find_runs(self._results, choices.runs, choices.folds)
        self._notes = (
            [f"Left out, with no finished fold's validation masks: {', '.join(idle)}."] if idle else []
        )
        self._baseline = the_run(self._runs, choices.baseline) if choices.baseline else None
        self._folds = folds_by_case(self._runs)

        first = self._runs[0]
        self._ending = first.folder.dataset_json["file_ending"]
        self._references = self._find_references()
        self._record = Record.of(first.folder.dataset_json)
        self._patients = patients_of(self._folds, first.folder.dataset_json)
        pairs = [Pair(case, [self._reference(case)], []) for case in self._folds]
        self._scorer = Scorer.of(
            first.folder.dataset_file, pairs, choices.protocol, postprocess=choices.postprocess
        )
        self._metric = Metric.of(self._scorer.protocol, choices.metric)

    def findings(self, progress: Progress | None = None) -> Findings:
        with Cache(self.output / ".cache.json") as cache:
            costs = {
                run: [FoldCost.of(run.folder.fold(fold), cache) for fold in run.folds] for run in self._runs
            }
            budgets = {run: budget_of(run, [fold.steps for fold in folds]) for run, folds in costs.items()}
            ensembles = self._ensembles(budgets)
            references = {case: self._reference(case) for case in self._folds}
            outcomes = score_models(
                [*self._runs, *ensembles],
                references,
                self._scorer,
                cache,
                self.output / "ensembles",
                self._choices.workers,
                progress,
            )
            edges = [self._edges(run, cache) for run in self._runs]

        trained = self._trained_rows(outcomes, costs, budgets)
        plain = trained | {each: self._ensemble_row(each, outcomes[each], trained) for each in ensembles}
        rows = list(plain.values())
        if self._scorer.record:
            rows += filter(
                None, (postprocessed(row, outcomes[model], self._metric) for model, row in plain.items())
            )
            self._store_postprocessing(outcomes)
        add_differences(rows, self._metric, self._patients)
        self._note_shared_patients()
        scans = self._raw / "imagesTr" if self._raw and self._choices.scans else None
        return Findings(
            self._results.name,
            self._scorer.protocol,
            self._metric,
            self._choices.margin,
            rows,
            self._patients,
            self._notes,
            illustrations.examples(trained, self._metric, self._scorer, self._references, scans),
            self._scorer.label_names,
            list(filter(None, edges)),
        )

    def write(self, findings: Findings) -> list[Path]:
        """The HTML report comes last."""
        from nnunet_gmln.comparison.report import documents, page

        texts = {
            self.output / "summary.csv": documents.summary_csv(findings),
            self.output / "cases.csv": documents.cases_csv(findings),
            self.output / "tables.md": documents.markdown(findings),
            self.output / "tables.tex": documents.latex(findings),
            self.output / "report.html": page.html(findings),
        }
        for path, text in texts.items():
            write_text(path, text)
        return list(texts)

    def _find_references(self) -> Path:
        for folder, name in ((self._preprocessed, "gt_segmentations"), (self._raw, "labelsTr")):
            if folder and (folder / name).is_dir():
                return folder / name
        raise InputError(
            f"The reference labels of {self._results.name} are neither in nnUNet_preprocessed "
            "(gt_segmentations) nor in nnUNet_raw (labelsTr)."
        )

    def _reference(self, case: str) -> Path:
        return self._references / (case + self._ending)

    def _expected_folds(self) -> set[int]:
        count = len(stored_splits(self._preprocessed, self._raw) or range(FOLDS))
        return set(self._choices.folds or range(count))

    def _ensembles(self, budgets: Mapping[Run, Budget]) -> list[Ensemble]:
        if self._choices.ensembles is not None:
            return named_ensembles(self._runs, self._choices.ensembles)
        obstacles = {ensemble: ensemble.obstacle() for ensemble in usual_ensembles(budgets)}
        self._notes += [f"No ensemble {each.name}: {why}." for each, why in obstacles.items() if why]
        return [ensemble for ensemble, why in obstacles.items() if not why]

    def _edges(self, run: Run, cache: Cache) -> EdgeWeights | None:
        try:
            return illustrations.edge_weights(run, self._preprocessed, cache)
        except (InputError, OSError) as error:
            self._notes.append(f"The weights between modalities of {run.name} are not shown: {error}")
            return None

    def _trained_rows(
        self,
        outcomes: Mapping[Model, Mapping[str, Outcomes]],
        costs: Mapping[Run, Sequence[FoldCost]],
        budgets: Mapping[Run, Budget],
    ) -> dict[Run, Row]:
        measured = all(any(fold.measured_seconds for fold in folds) for folds in costs.values())
        if not measured and any(fold.logged_seconds for folds in costs.values() for fold in folds):
            self._notes.append(
                "Time a case is from nnU-Net's logs, and includes waiting for masks to be written."
            )
        baselines = choose_baselines(budgets, self._baseline)
        if not any(baselines.values()) and len(self._runs) > 1:
            self._notes.append("There is no stock nnU-Net to compare with. --baseline names another run.")
        rows = {}
        for run, baseline in baselines.items():
            scores = {case: by_rule[0] for case, by_rule in outcomes[run].items()}
            folds = {case: self._folds[case] for case in scores}
            row = rows[run] = Row(
                run.name, "run", folds, scores, run_cost(costs[run], measured=measured), run.source
            )
            row.curves = [fold.curve for fold in costs[run] if fold.curve]
            if unfinished := sorted(self._expected_folds() - run.folds.keys()):
                row.notes.append(f"Unfinished: {listed(unfinished)}.")
            if len({fold.steps for fold in costs[run]} - {None}) > 1:
                row.notes.append(f"The folds have unequal budgets: {budgets[run].steps} steps.")
            if origin := run.recipe.get("pretrained"):
                leak = " It may have seen these cases, which flatters it." * (
                    origin["dataset"] == self._results.name
                )
                row.notes.append(
                    f"Fine-tuned from a model of {origin['dataset']}, whose steps are not counted.{leak}"
                )
            if baseline:
                row.against = baseline.name
                if unequal := budgets[run].differences(budgets[baseline]):
                    row.notes.append(f"Budget unlike {baseline.name}'s: {'; '.join(unequal)}.")
        if len({fold.device for folds in costs.values() for fold in folds} - {None}) > 1:
            self._notes.append(
                "The folds ran on different devices, so their times and memory do not compare."
            )
        return rows

    def _ensemble_row(
        self, ensemble: Ensemble, outcomes: Mapping[str, Outcomes], rows: Mapping[Run, Row]
    ) -> Row:
        members = [rows[member] for member in ensemble.members]
        return Row(
            ensemble.name,
            "ensemble",
            {case: self._folds[case] for case in outcomes},
            {case: by_rule[0] for case, by_rule in outcomes.items()},
            ensemble_cost([member.cost for member in members]),
            f"the mean of the probabilities of {', '.join(member.name for member in members)}",
            against=next((member.against for member in reversed(members) if member.against), None),
            notes=list(dict.fromkeys(note for member in members for note in member.notes)),
        )

    def _store_postprocessing(self, outcomes: Mapping[Model, Mapping[str, Outcomes]]) -> None:
        """Only from the default view of the data, so that looking at it otherwise never changes a model."""
        if (
            not self._record
            or self._choices.folds
            or self._scorer.protocol.name != self._record.edition.protocol
        ):
            return
        for run in self._runs:
            rule = CANDIDATES[
                Fitter(outcomes[run], Metric.of(self._scorer.protocol)).best_on(list(outcomes[run]))
            ]
            try:
                run.folder.write_postprocessing(rule.to_json())
            except OSError as error:
                self._notes.append(
                    f"The thresholds of {run.name} were not stored for predict: {error.strerror}."
                )

    def _note_shared_patients(self) -> None:
        folds: dict[str, set[int]] = {}
        for case, patient in self._patients.items():
            folds.setdefault(patient, set()).add(self._folds[case])
        if split := sum(len(own) > 1 for own in folds.values()):
            self._notes.append(
                f"Patients with scans in several folds: {split}. That flatters every run's scores."
            )
