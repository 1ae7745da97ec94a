"""Ensembles across networks: nnU-Net's averaging of the probabilities that each saved in validation."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

from nnunet_gmln.comparison.pairing import Budget
from nnunet_gmln.comparison.runs import Run, the_run
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import atomic

_IMPORTING = Lock()  # nnU-Net's modules import each other in circles, which threads cannot do at once


@dataclass(frozen=True, eq=False)
class Ensemble:
    members: Sequence[Run]

    @property
    def name(self) -> str:
        return "+".join(member.name for member in self.members)

    @cached_property
    def folds(self) -> dict[int, Sequence[str]]:
        first, *others = self.members
        return {
            fold: cases for fold, cases in first.folds.items() if all(fold in run.folds for run in others)
        }

    def obstacle(self) -> str | None:
        if not self.folds:
            return "its members have no finished fold in common"
        if len({member.folder.plans["image_reader_writer"] for member in self.members}) > 1:
            return "its members' plans read scans in different orientations"
        for fold, cases in self.folds.items():
            for run in self.members:
                if not all(run.file(fold, case, ".npz").is_file() for case in cases):
                    return f"fold {fold} of {run.name} has no probabilities (nnUNetv2_train ... --val --npz saves them)"
        return None

    def probability_files(self, fold: int, case: str) -> list[Path]:
        return [member.file(fold, case, ".npz") for member in self.members]

    def write_mask(self, fold: int, case: str, path: Path) -> None:
        """As nnUNetv2_ensemble does, but the geometry comes from a member's mask and not from a pickle."""
        with _IMPORTING:
            from nnunetv2.ensembling.ensemble import average_probabilities

            labels, writer = self._nnunet
        files = self.probability_files(fold, case)
        try:
            probabilities = average_probabilities(list(map(str, files)))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{' or '.join(map(str, files))} is damaged ({error}).") from None
        _, geometry = writer.read_seg(str(self.members[0].file(fold, case)))
        with atomic(path) as draft:
            writer.write_seg(
                labels.convert_probabilities_to_segmentation(probabilities), str(draft), geometry
            )

    @cached_property
    def _nnunet(self) -> tuple[Any, Any]:
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        plans = PlansManager(self.members[0].folder.plans)
        return plans.get_label_manager(self.members[0].folder.dataset_json), plans.image_reader_writer_class()


def named_ensembles(runs: Sequence[Run], names: Sequence[str]) -> list[Ensemble]:
    ensembles = {}
    for name in names:
        members = {the_run(runs, member.strip()) for member in name.split("+")}
        if len(members) < 2:
            raise InputError(f"--ensemble takes two runs or more, such as gmln+hmnet, not {name!r}.")
        ensemble = Ensemble([run for run in runs if run in members])
        if obstacle := ensemble.obstacle():
            raise InputError(f"There can be no ensemble {ensemble.name}: {obstacle}.")
        ensembles[ensemble.name] = ensemble
    return list(ensembles.values())


def usual_ensembles(budgets: Mapping[Run, Budget]) -> list[Ensemble]:
    """For each budget: our two networks, and those with stock. They are fixed, not picked by their scores."""
    ensembles = []
    for budget in dict.fromkeys(budgets.values()):
        alike = {run.contender: run for run in reversed(list(budgets)) if budgets[run] == budget}
        ours = [alike[name] for name in ("gmln", "hmnet") if name in alike]
        groups = [ours, [alike["stock"], *ours]] if "stock" in alike else [ours]
        ensembles += [Ensemble(members) for members in groups if len(members) > 1]
    return ensembles
