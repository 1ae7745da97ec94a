"""Ensembles across networks: nnU-Net's averaging of the probabilities that each saved in validation."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from threading import Lock
from typing import Any

from nnunet_gmln.comparison.cache import Cache
from nnunet_gmln.comparison.methods import Method, the_method
from nnunet_gmln.comparison.outcomes import MaskSet
from nnunet_gmln.comparison.pairing import Budget
from nnunet_gmln.comparison.runs import Run
from nnunet_gmln.comparison.scorer import Scorer
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.reading import sidecar_of
from nnunet_gmln.files import atomic

_IMPORTING = Lock()  # nnU-Net's modules import each other in circles, which threads cannot do at once


@dataclass(frozen=True, eq=False)
class Ensemble:
    """With several seeds, the members' first runs make one ensemble, their second runs another, and so on."""

    members: Sequence[Method]

    @property
    def name(self) -> str:
        return "+".join(member.name for member in self.members)

    def obstacle(self) -> str | None:
        for runs in self._repeats:
            if not (cases := _shared_cases(runs)):
                return "its members have no finished fold in common"
            if len({run.folder.plans["image_reader_writer"] for run in runs}) > 1:
                return "its members' plans read scans in different orientations"
            for run, case in product(runs, sorted(cases)):
                if not run.file(case, ".npz").is_file():
                    return (
                        f"fold {run.cases[case]} of {run.name} has no probabilities "
                        "(nnUNetv2_train ... --val --npz saves them)"
                    )
        return None

    def mask_sets(self, scorer: Scorer, folder: Path, cache: Cache) -> dict[str, MaskSet]:
        """Their masks are written under `folder` when they are asked for."""

        def masks_of(runs: Sequence[Run]) -> MaskSet:
            name = "+".join(run.name for run in runs)

            def files(case: str) -> list[Path]:
                path, key = folder / name / runs[0].file(case).name, f"ensemble/{name}/{case}"
                if not path.is_file():
                    cache.forget(key)
                cache.get(
                    key, [run.file(case, ".npz") for run in runs], partial(_write_mask, runs, case, path)
                )
                return [path]

            return MaskSet(name, scorer, _shared_cases(runs), files)

        return {
            " + ".join(dict.fromkeys(run.label for run in runs)): masks_of(runs) for runs in self._repeats
        }

    @property
    def _repeats(self) -> list[tuple[Run, ...]]:
        return list(zip(*(member.runs for member in self.members), strict=False))


def _shared_cases(runs: Sequence[Run]) -> set[str]:
    return set(runs[0].cases).intersection(*(run.cases for run in runs))


def _write_mask(runs: Sequence[Run], case: str, path: Path) -> None:
    """As nnUNetv2_ensemble does, but the geometry comes from a member's mask and not from a pickle."""
    with _IMPORTING:
        from nnunetv2.ensembling.ensemble import average_probabilities

        labels, writer = _labels_and_writer(runs[0])
    files, member = [run.file(case, ".npz") for run in runs], runs[0].file(case)
    try:
        probabilities = average_probabilities(list(map(str, files)))
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{' or '.join(map(str, files))} is damaged ({error}).") from None
    _, geometry = writer.read_seg(str(member))
    with atomic(path) as draft:
        writer.write_seg(labels.convert_probabilities_to_segmentation(probabilities), str(draft), geometry)
        if sidecar := sidecar_of(draft):
            sidecar.replace(path.with_name(sidecar.name))


@lru_cache
def _labels_and_writer(run: Run) -> tuple[Any, Any]:
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    plans = PlansManager(run.folder.plans)
    return plans.get_label_manager(run.folder.dataset_json), plans.image_reader_writer_class()


def named_ensembles(methods: Sequence[Method], names: Sequence[str]) -> list[Ensemble]:
    ensembles = {}
    for name in names:
        members = {the_method(methods, member.strip()) for member in name.split("+")}
        if len(members) < 2:
            raise InputError(f"--ensemble takes two runs or more, such as gmln+hmnet, not {name!r}.")
        ensemble = Ensemble([method for method in methods if method in members])
        if obstacle := ensemble.obstacle():
            raise InputError(f"There can be no ensemble {ensemble.name}: {obstacle}.")
        ensembles[ensemble.name] = ensemble
    return list(ensembles.values())


def usual_ensembles(budgets: Mapping[Method, Budget]) -> list[Ensemble]:
    """For each budget: our two networks, and those with stock. They are fixed, not picked by their scores."""
    ensembles = []
    for budget in dict.fromkeys(budgets.values()):
        alike = {each.first.contender: each for each in reversed(list(budgets)) if budgets[each] == budget}
        ours = [alike[name] for name in ("gmln", "hmnet") if name in alike]
        groups = [ours, [alike["stock"], *ours]] if "stock" in alike else [ours]
        ensembles += [Ensemble(members) for members in groups if len(members) > 1]
    return ensembles
