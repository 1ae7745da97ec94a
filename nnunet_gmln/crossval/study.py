"""A cross-validation as a whole: what is to be prepared, and which folds are to be trained."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from nnunet_gmln import workspace
from nnunet_gmln.brats.splits import Splits
from nnunet_gmln.crossval.contenders import (
    STOCK_EPOCHS,
    Conditions,
    Entry,
    choose_contenders,
    enter,
)
from nnunet_gmln.crossval.jobs import Job
from nnunet_gmln.crossval.outdated import Outdated
from nnunet_gmln.crossval.preparation import Preparation
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json
from nnunet_gmln.plans_templates.plans_file import configuration_of, read_plans, write_plans
from nnunet_gmln.plans_templates.recipe import PLANS_KEY, checked_settings, training_settings
from nnunet_gmln.results.safeguards import check_setup_unchanged
from nnunet_gmln.user_modules import for_children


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
        pretrained: Path | None = None,
    ) -> Self:
        """Writes nothing."""
        chosen = choose_contenders(contenders, ablation, pretrained)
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
        for own in filter(None, (contender.plans for contender in chosen)):
            if own != source and not (path := replace(preparation, plans=own).plans_file).is_file():
                raise InputError(
                    f"{path} does not exist. Make it with `nnunet-gmln plans` or nnUNetv2_plan_experiment."
                )

        splits = preparation.splits()
        folds = sorted(set(folds)) if folds else range(len(splits))
        if folds[-1] >= len(splits):
            raise InputError(f"{results.name} has folds 0 to {len(splits) - 1}, and no fold {folds[-1]}.")
        jobs = [
            Job(
                entry.contender.name,
                results,
                entry.trainer,
                entry.plans,
                configuration,
                fold,
                budget,
                device,
                tuple(for_children().items()),
            )
            for fold in folds
            for entry in entries
        ]
        return cls(preparation, conditions, entries, splits, jobs)

    def commands(self) -> list[list[str]]:
        """Those that would do by hand what is left."""
        self._outdated().refuse()
        left = [job for job in self.jobs if not job.is_finished]
        if not left:
            return []
        preparing = self.preparation.command()
        deriving = [command for entry in self._derived() for command in self._plans_commands(entry)]
        return [*([preparing] if preparing else []), *deriving, *(job.command for job in left)]

    def review(self, report: Callable[[str], None], *, redo: bool = False) -> None:
        """Comes before `prepare`, which replaces the labels that earlier folds were trained on."""
        self._outdated().settle(report, redo=redo)

    def _outdated(self) -> Outdated:
        self.preparation.data.check_description()
        planned = (
            job for job in self.jobs if replace(self.preparation, plans=job.plans).plans_file.is_file()
        )
        return Outdated.among(planned, self.splits, self.preparation.data)

    def prepare(self, report: Callable[[str], None], *, redo: bool = False) -> None:
        self.preparation.run(report)
        with self.preparation.lock():
            self.preparation.fix_splits(self.splits)
            self._derive_plans()
        for entry in self._derived():  # other plans may need other data
            replace(self.preparation, plans=entry.plans).run(report)
        self.review(report, redo=redo)  # the derived plans may have changed with their source
        for job in self.jobs:
            check_setup_unchanged(job.folder, job.current_setup(), resuming=True)
            job.run.write_contender(job.contender)

    def _derived(self) -> list[Entry]:
        by_plans = {entry.plans: entry for entry in self.entries}
        return [entry for name, entry in by_plans.items() if name != self.conditions.source_plans]

    def _derive_plans(self) -> None:
        if not (entries := self._derived()):
            return
        from nnunet_gmln.plans_templates.derive import derive_plans

        shared, folder = self.conditions, self.preparation.folder
        for entry in entries:
            source = read_plans(folder, entry.contender.plans or shared.source_plans)
            if path := entry.contender.pretrained:
                from nnunet_gmln.results.loading import load_model
                from nnunet_gmln.results.pretrained import plans_around

                described, configuration = self.preparation.data.dataset_json, self.preparation.configuration
                source = plans_around(load_model(path), path, source, described, configuration)
            plans = derive_plans(
                source,
                entry.contender.template,
                name=entry.plans,
                settings=self._settings_of(entry),
                patch_size=shared.patch_size,
                batch_size=shared.batch_size,
            )
            configuration_of(plans, self.preparation.configuration)
            write_plans(folder, plans, overwrite=True)

    def _settings_of(self, entry: Entry) -> dict[str, Any]:
        """A contender's own plans keep their settings, where the shared ones are silent."""
        own = (
            replace(self.preparation, plans=entry.contender.plans).plans_file
            if entry.contender.plans
            else None
        )
        return (training_settings(read_json(own)) if own and own.is_file() else {}) | dict(entry.settings)

    def _plans_commands(self, entry: Entry) -> list[list[str]]:
        shared = self.conditions
        command = ["nnunet-gmln", "plans", self.preparation.dataset, entry.contender.template]
        command += ["--source", entry.contender.plans or shared.source_plans, "--name", entry.plans]
        for key, value in self._settings_of(entry).items():
            command += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
        if shared.patch_size:
            command += ["--patch-size", *map(str, shared.patch_size)]
        command += ["--batch-size", str(shared.batch_size)] if shared.batch_size else []
        if model := entry.contender.pretrained:
            command += ["--pretrained", str(model), "--configuration", self.preparation.configuration]
        return (
            [command, replace(self.preparation, plans=entry.plans).preprocessing()]
            if model or entry.contender.plans
            else [command]
        )


def _settings_in_source(preparation: Preparation) -> dict[str, Any]:
    if not preparation.plans_file.is_file():
        return {}
    plans = read_json(preparation.plans_file)
    if not isinstance(plans, dict) or "configurations" not in plans:
        raise InputError(f"{preparation.plans_file} is not a plans file.")
    architecture = configuration_of(plans, preparation.configuration).get("architecture", {})
    section = plans.get(PLANS_KEY, {})
    is_ours = architecture.get("network_class_name", "").startswith("nnunet_gmln.")
    if is_ours or section.get("template", "unet") != "unet" or "pretrained" in section:
        raise InputError(
            f"{preparation.plans} names one of our networks or a pretrained model, which stock would then train too. "
            f"Give these plans to one contender: --contenders stock,NAME=TRAINER:{preparation.plans}"
        )
    return training_settings(plans)
