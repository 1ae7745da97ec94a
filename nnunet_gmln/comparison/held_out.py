"""Compares folders of masks of one test set, whatever made them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nnunet_gmln.brats.editions import ASK_FOR_EDITION
from nnunet_gmln.brats.splits import patients_of
from nnunet_gmln.comparison import illustrations
from nnunet_gmln.comparison.cache import Cache
from nnunet_gmln.comparison.choices import Choices
from nnunet_gmln.comparison.findings import Cause, Endpoint, Findings, Repeat, Row
from nnunet_gmln.comparison.outcomes import MaskSet, score_all
from nnunet_gmln.comparison.rows import add_differences, rename
from nnunet_gmln.comparison.scorer import Scorer
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.folders import NO_PREDICTION
from nnunet_gmln.evaluation.pairing import pair_files
from nnunet_gmln.evaluation.rules import Options, Rules
from nnunet_gmln.files import read_json
from nnunet_gmln.scans.cases import Case, list_cases
from nnunet_gmln.scans.names import case_key, listed
from nnunet_gmln.scans.parallel import Progress


class FolderComparison:
    """Making one pairs the files; `findings` does the work. Folders of one name are runs of one method."""

    def __init__(
        self,
        reference: Path,
        folders: Sequence[tuple[str, Path]],
        choices: Choices,
        output: Path | None = None,
        *,
        options: Options = Options(),  # noqa: B008
        editions: Mapping[str, str] | None = None,  # of the predictions, by name
        only_predicted: bool = False,
    ) -> None:
        self._reference, self._choices, self.output = reference, choices, output or Path("comparison")
        names = list(dict.fromkeys(name for name, _ in folders))
        if unknown := {choices.baseline or names[0], *(editions or ())}.difference(names):
            raise InputError(f"No folder is called {min(unknown)!r}. There are: {', '.join(names)}.")
        if len({(name, folder.resolve()) for name, folder in folders}) < len(folders):
            raise InputError("A folder is given twice under one name, and would count as two runs.")
        self._sets: dict[str, dict[Path, MaskSet]] = defaultdict(dict)
        self._references: dict[str, Sequence[Path]] = {}
        self._notes: list[str] = []
        lacking = defaultdict(list)
        for name, folder in folders:
            pairing = pair_files(reference, folder)
            edition = (editions or {}).get(name, options.prediction_edition)
            rules = Rules.of(
                pairing.pairs, replace(options, protocol=choices.protocol, prediction_edition=edition)
            )
            files = {pair.case: pair.predictions for pair in pairing.pairs}
            self._sets[name][folder] = MaskSet(name, Scorer(rules), files, files.__getitem__)
            self._references |= {pair.case: pair.references for pair in pairing.pairs}
            for case in pairing.unpredicted:
                lacking[case].append(str(folder))
            if extra := pairing.unreferenced:
                self._notes.append(
                    f"Masks in {folder} without a reference: {len(extra)} ({listed(extra, 3)})."
                )

        self._all = [masks for sets in self._sets.values() for masks in sets.values()]
        self._rules, *others = (masks.scorer.rules for masks in self._all)
        if any(
            (each.protocol, each.edition) != (self._rules.protocol, self._rules.edition) for each in others
        ):
            raise InputError(
                f"The folders' dataset.json files disagree on the references' labels. {ASK_FOR_EDITION}"
            )
        self._endpoint = Endpoint.of(self._rules.protocol, choices.metric, choices.region, choices.margin)
        self._references = {case: files for case, files in self._references.items() if case not in lacking}
        if not self._references:
            raise InputError("No case has a mask in every folder.")
        self._examples = illustrations.chosen_cases(choices.examples, self._references)
        self._missing = {case: f"{NO_PREDICTION} in {' and '.join(where)}" for case, where in lacking.items()}
        if only_predicted and lacking:
            self._missing = {}
            self._notes.append(
                f"Cases that are left out because a folder has no mask of them: {len(lacking)} "
                f"({listed(sorted(lacking), 3)}). If a method failed on them, that flatters it."
            )

    def findings(self, progress: Progress | None = None) -> Findings:
        choices = self._choices
        with Cache(self.output) as cache:
            scored = score_all(self._all, self._references, cache, choices.workers, progress, self._missing)
        rows = {
            name: Row(
                name,
                "method",
                [Repeat(str(folder), scored.plain(masks)) for folder, masks in sets.items()],
                "; ".join(map(str, sets)),
            )
            for name, sets in self._sets.items()
        }
        baseline = rows[choices.baseline or next(iter(rows))]
        for row in set(rows.values()) - {baseline}:
            row.against, row.cause = baseline, Cause(None, "masks do not tell how a model was trained")
        patients = self._patients(list(scored.spacings))
        rename(list(rows.values()), choices.renames)
        add_differences(list(rows.values()), self._endpoint, patients, is_complete=not scored.problems)
        shown = {rows[name]: next(iter(sets.values())) for name, sets in self._sets.items()}
        return Findings(
            self._reference.resolve().name,
            self._endpoint,
            list(rows.values()),
            patients,
            list(scored.spacings.values()),
            self._notes,
            scored.problems,
            illustrations.label_names(self._rules),
            illustrations.examples(shown, self._endpoint, self._references, self._scan, self._examples),
        )

    @property
    def _root(self) -> Path:
        """nnU-Net keeps the scans and dataset.json beside the folder of the labels."""
        is_nnunets = self._reference.resolve().name in ("labelsTr", "labelsTs")
        return self._reference.resolve().parent if is_nnunets else self._reference

    @cached_property
    def _cases(self) -> dict[str, Case]:
        with suppress(InputError):
            return {case_key(case.name): case for case in list_cases(self._root)}
        return {}

    def _patients(self, cases: Sequence[str]) -> dict[str, str]:
        described = self._root / "dataset.json"
        patients = patients_of(cases, read_json(described, dict) if described.is_file() else {})
        stated = {case: found.stated_patient for case in cases if (found := self._cases.get(case_key(case)))}
        return {case: stated.get(case) or patient for case, patient in patients.items()}

    def _scan(self, case: str) -> illustrations.Scans:
        found = self._cases.get(case_key(case)) if self._choices.scans else None
        return {name: sources[0] for name, sources in found.channels.items()} if found else {}
