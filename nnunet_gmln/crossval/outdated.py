"""Folds that were trained from other plans, cases or labels than a study would give them now."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self

from nnunet_gmln.brats.splits import Splits
from nnunet_gmln.crossval.jobs import Job
from nnunet_gmln.errors import InputError
from nnunet_gmln.results.basis import relabelled, some_of
from nnunet_gmln.results.safeguards import case_changes_of, move_earlier_results, setup_changes_of
from nnunet_gmln.results.training_data import TrainingData


@dataclass(frozen=True)
class Outdated:
    to_train: dict[Job, str] = field(default_factory=dict)  # with what they were trained
    to_validate: dict[Job, str] = field(default_factory=dict)  # with the cases whose labels changed

    @classmethod
    def among(cls, jobs: Iterable[Job], splits: Splits, data: TrainingData) -> Self:
        found = cls()
        for job in (job for job in jobs if job.folder.checkpoints):
            now = data.basis(job.current_setup(), splits[job.fold], prepared=False)
            # A fold without a record has presumably read the labels that are preprocessed.
            before = job.folder.basis() or data.basis(now.setup, splits[job.fold])
            changes = [f"other {key}" for key in setup_changes_of(job.folder, now.setup)]
            if changes := changes + (case_changes_of(job.folder, now) or before.case_changes(now)):
                found.to_train[job] = " and ".join(changes)
            elif job.is_finished and (cases := relabelled(before.validation, now.validation)):
                found.to_validate[job] = some_of(cases)
        return found

    def refuse(self) -> None:
        if self.to_train:
            listed = "".join(
                f"\n  {job} was trained with {changes}" for job, changes in self.to_train.items()
            )
            raise InputError(
                f"The plans, splits or dataset have changed since these folds were trained:{listed}\n"
                "Restore what has changed, or give --redo to set these results aside and train them anew."
            )

    def settle(self, report: Callable[[str], None], *, redo: bool) -> None:
        """Days of training are repeated only when asked for. A validation is simply run again."""
        if not redo:
            self.refuse()
        for job, changes in self.to_train.items():
            if (lock := job.claim()) is None:
                raise InputError(f"Another process is training {job}. End it before --redo.")
            earlier = move_earlier_results(job.folder)
            lock.release()
            report(f"{job} was trained with {changes}. It was moved to {earlier}")
        for job, cases in self.to_validate.items():
            job.folder.summary_file.unlink()
            report(f"{job} will be validated again, since the label of {cases} has changed.")
