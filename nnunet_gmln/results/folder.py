"""A run's folder: one trainer on one plans file and configuration, with its folds."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from nnunet_gmln.brats.postprocessing import POSTPROCESSING_FILE
from nnunet_gmln.files import read_json, write_json
from nnunet_gmln.plans_templates.plans_file import configuration_of
from nnunet_gmln.results.fold import Fold

_CONTENDER = "contender.json"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, results: Path, trainer: str, plans: str, configuration: str) -> Self:
        """`results` is the dataset's folder in nnUNet_results."""
        return cls(results / f"{trainer}__{plans}__{configuration}")

    @classmethod
    def all_in(cls, results: Path) -> list[Self]:
        found = sorted(results.glob("[!.]*__*__*"))
        return [cls(path) for path in found if path.is_dir() and path.name.count("__") == 2]

    @property
    def trainer(self) -> str:
        return self.path.name.split("__")[0]

    @property
    def plans_name(self) -> str:
        return self.path.name.split("__")[1]

    @property
    def configuration_name(self) -> str:
        return self.path.name.split("__")[2]

    @property
    def plans_file(self) -> Path:
        return self.path / "plans.json"

    @property
    def dataset_file(self) -> Path:
        return self.path / "dataset.json"

    @cached_property
    def plans(self) -> dict[str, Any]:
        return read_json(self.plans_file, dict)

    @cached_property
    def dataset_json(self) -> dict[str, Any]:
        return read_json(self.dataset_file, dict)

    @cached_property
    def configuration(self) -> dict[str, Any]:
        return configuration_of(self.plans, self.configuration_name)

    def fold(self, name: int | str) -> Fold:
        return Fold(self.path / f"fold_{name}")

    def folds(self) -> list[Fold]:
        """All that were started."""
        return [Fold(path) for path in sorted(self.path.glob("fold_*")) if path.is_dir()]

    def contender(self) -> str | None:
        """The name that crossval was given for this run."""
        return (self._optional(_CONTENDER) or {}).get("name")

    def write_contender(self, name: str) -> None:
        write_json(self.path / _CONTENDER, {"format": 1, "name": name})

    def postprocessing(self) -> Any:
        return self._optional(POSTPROCESSING_FILE)

    def write_postprocessing(self, content: Any) -> None:
        write_json(self.path / POSTPROCESSING_FILE, content)

    def _optional(self, name: str) -> Any:
        return read_json(self.path / name) if (self.path / name).is_file() else None
