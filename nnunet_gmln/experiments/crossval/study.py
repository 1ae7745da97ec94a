"""A cross-validation as a whole: what is to be prepared, and which folds are to be trained."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from nnunet_gmln import workspace
from nnunet_gmln.brats.splits import Splits
from nnunet_gmln.errors import InputError
from nnunet_gmln.experiments.crossval.contenders import (
    STOCK_EPOCHS,
    Conditions,
    Entry,
    choose_contenders,
    enter,
)
from nnunet_gmln.experiments.crossval.fold_state import validated_files
from nnunet_gmln.experiments.crossval.jobs import Job
from nnunet_gmln.experiments.crossval.preparation import Preparation, configuration_of
from nnunet_gmln.files import read_json
from nnunet_gmln.plans_templates.recipe import checked_settings, training_settings
from nnunet_gmln.trainers.fold_folder import check_plans_unchanged


@dataclass(frozen=True)
class Study:
    preparation: Preparation
    conditions: Conditions
    entries: Sequence[Entry]
    splits: Splits
    jobs: Sequence[Job]  # fold by fold, so that a comparison is possible early

    @classmethod
    def design(
        cls,
        dataset: str | int,
        *,
        contenders: Sequence[str] | None = None,
        ablation: str | None = None,
        folds: Sequence[int] | None = None,
        epochs: int | None = None,
        settings: dict[str, Any] | None = None,
        patch_size: Sequence[int] | None = None,
        batch_size: int | None = None,
        plans: str | None = None,
        spacing: float | None = None,
        configuration: str = "3d_fullres",
        device: str = "cuda",
    ) -> Self:
        """Writes nothing."""
        chosen = choose_contenders(contenders, ablation)
        if plans and spacing:
            raise InputError("--spacing makes new plans, so it cannot go with --plans.")
        source = (plans or (f"nnUNetPlans_{spacing:g}mm" if spacing else "nnUNetPlans")).removesuffix(".json")
        results = workspace.dataset_folder("nnUNet_results", dataset).absolute()
        preparation = Preparation(results.name, source, configuration, spacing)

        settings = dict(settings or {})
        if epochs is not None and settings.setdefault("epochs", epochs) != epochs:
            raise InputError(f"--epochs {epochs} contradicts --set epochs={settings['epochs']}.")
        inherited = _settings_in_source(preparation)
        settings = inherited | settings
        budget = checked_settings({"epochs": settings.pop("epochs", STOCK_EPOCHS)})["epochs"]
        conditions = Conditions(source, budget, settings, patch_size, batch_size, bool(inherited))
        entries = enter(chosen, conditions)

        splits = preparation.splits()
        folds = sorted(set(folds)) if folds else range(len(splits))
        if folds[-1] >= len(splits):
            raise InputError(f"{results.name} has folds 0 to {len(splits) - 1}, and no fold {folds[-1]}.")
        jobs = [
            Job(
                entry.contender.name, results, entry.trainer, entry.plans, configuration, fold, budget, device
            )
            for fold in folds
            for entry in entries
        ]
        return cls(preparation, conditions, entries, splits, jobs)

    def commands(self) -> list[list[str]]:
        """Those that would do by hand what is left."""
        left = [job for job in self.jobs if not job.is_finished]
        if not left:
            return []
        preparing = self.preparation.command()
        deriving = [self._plans_command(entry) for entry in self._derived()]
        return [*([preparing] if preparing else []), *deriving, *(job.command for job in left)]

    def prepare(self, report: Callable[[str], None]) -> None:
        self.preparation.run(report)
        with self.preparation.lock():
            self.preparation.fix_splits(self.splits)
            self._derive_plans()
        for job in self.jobs:
            plans = read_json(replace(self.preparation, plans=job.plans).plans_file)
            check_plans_unchanged(job.folder, plans, job.configuration, resuming=True)
            files, cases = validated_files(job.folder), sorted(self.splits[job.fold]["val"])
            if files is not None and not _are_named_after(files, cases):
                raise InputError(
                    f"{job.folder} was validated on other cases than splits_final.json now gives that fold. "
                    "Restore the splits, or move these results away."
                )

    def _derived(self) -> list[Entry]:
        by_plans = {entry.plans: entry for entry in self.entries}
        return [entry for name, entry in by_plans.items() if name != self.conditions.source_plans]

    def _derive_plans(self) -> None:
        if not (entries := self._derived()):
            return
        from nnunet_gmln.plans_templates.derive import derive_plans, read_plans, write_plans

        shared, folder = self.conditions, self.preparation.folder
        for entry in entries:
            plans = derive_plans(
                read_plans(folder, shared.source_plans),
                entry.contender.template,
                name=entry.plans,
                settings=entry.settings,
                patch_size=shared.patch_size,
                batch_size=shared.batch_size,
            )
            configuration_of(plans, self.preparation.configuration)
            write_plans(folder, plans, overwrite=True)

    def _plans_command(self, entry: Entry) -> list[str]:
        shared = self.conditions
        command = ["nnunet-gmln", "plans", self.preparation.dataset, entry.contender.template]
        command += ["--source", shared.source_plans, "--name", entry.plans]
        for key, value in entry.settings.items():
            command += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
        if shared.patch_size:
            command += ["--patch-size", *map(str, shared.patch_size)]
        return command + (["--batch-size", str(shared.batch_size)] if shared.batch_size else [])


def _are_named_after(files: Sequence[str], cases: Sequence[str]) -> bool:
    endings = {files[0].removeprefix(case) for case in cases if files and files[0].startswith(case)}
    return any(set(files) == {case + ending for case in cases} for ending in endings)


def _settings_in_source(preparation: Preparation) -> dict[str, Any]:
    if not preparation.plans_file.is_file():
        return {}
    plans = read_json(preparation.plans_file)
    if not isinstance(plans, dict) or "configurations" not in plans:
        raise InputError(f"{preparation.plans_file} is not a plans file.")
    architecture = configuration_of(plans, preparation.configuration).get("architecture", {})
    if architecture.get("network_class_name", "").startswith("nnunet_gmln."):
        raise InputError(
            f"{preparation.plans} names one of our networks, which stock would then train too. "
            "Give --plans the plans that it was derived from, and the template in --contenders."
        )
    return training_settings(plans)
