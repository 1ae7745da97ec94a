"""What each BraTS edition calls its labels, and how to tell the editions apart."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.names import MODALITIES, brats_case


class Tissue(StrEnum):
    NECROSIS = "necrotic or non-enhancing core"
    OEDEMA = "oedema"
    ENHANCING = "enhancing tumour"
    CAVITY = "resection cavity"
    CYST = "cyst"
    TARGET = "gross tumour volume"


REGION_TISSUES = {
    "WT": (Tissue.OEDEMA, Tissue.NECROSIS, Tissue.CYST, Tissue.ENHANCING, Tissue.TARGET),
    "TC": (Tissue.NECROSIS, Tissue.CYST, Tissue.ENHANCING),
    "ET": (Tissue.ENHANCING,),
    "NETC": (Tissue.NECROSIS,),
    "SNFH": (Tissue.OEDEMA,),
    "ED": (Tissue.OEDEMA,),
    "CC": (Tissue.CYST,),
    "RC": (Tissue.CAVITY,),
    "GTV": (Tissue.TARGET,),
}


@dataclass(frozen=True)
class Edition:
    name: str
    labels: Mapping[Tissue, int]
    protocol: str
    channels: tuple[str, ...] = MODALITIES
    skull_stripped: bool | None = True  # None: some scans are, and some are not

    @property
    def challenge(self) -> str:
        return self.name.partition("-")[2].upper() or "GLI"

    @property
    def values(self) -> list[int]:
        return sorted(self.labels.values())

    def values_for(self, tissues: Mapping[int, Tissue]) -> dict[int, int]:
        """From the values of `tissues` to this edition's, for those that it has a place for."""
        values = dict(self.labels)
        if (
            Tissue.NECROSIS in values
        ):  # Editions without them count a cyst as core, and a cavity as no tumour.
            values = {Tissue.CYST: values[Tissue.NECROSIS], Tissue.CAVITY: 0} | values
        return {value: values[tissue] for value, tissue in tissues.items() if tissue in values}

    def region(self, name: str) -> tuple[int, ...]:
        """The label values of a region, such as (1, 4) for "TC" in 2021."""
        return tuple(sorted(self.labels[tissue] for tissue in REGION_TISSUES[name] if tissue in self.labels))


_UNTIL_2021 = {Tissue.NECROSIS: 1, Tissue.OEDEMA: 2, Tissue.ENHANCING: 4}
_SINCE_2023 = {Tissue.NECROSIS: 1, Tissue.OEDEMA: 2, Tissue.ENHANCING: 3}
_AFTER_SURGERY = {**_SINCE_2023, Tissue.CAVITY: 4}
_PAEDIATRIC = {Tissue.ENHANCING: 1, Tissue.NECROSIS: 2, Tissue.CYST: 3, Tissue.OEDEMA: 4}
_DECATHLON = {Tissue.OEDEMA: 1, Tissue.NECROSIS: 2, Tissue.ENHANCING: 3}

EDITIONS = {
    edition.name: edition
    for edition in (
        *(Edition(str(year), _UNTIL_2021, "legacy") for year in range(2017, 2022)),
        *(Edition(f"2023-{task}", _SINCE_2023, "brats2023") for task in ("gli", "men", "met", "ssa")),
        Edition("2023-ped", _SINCE_2023, "brats2023", skull_stripped=None),
        Edition("2024-gli", _AFTER_SURGERY, "brats2024"),
        Edition("2024-ssa", _SINCE_2023, "brats2024"),
        Edition("2024-ped", _PAEDIATRIC, "brats2024", skull_stripped=None),
        Edition("2024-goat", _SINCE_2023, "brats2024"),
        Edition("2024-men-rt", {Tissue.TARGET: 1}, "brats2024", ("T1ce",), skull_stripped=None),
        Edition("2025-gli", _AFTER_SURGERY, "brats2024"),
        Edition("2025-met", _AFTER_SURGERY, "brats2024"),
        Edition("msd", _DECATHLON, "legacy"),
    )
}
ASK_FOR_EDITION = f"Give --edition, one of {', '.join(EDITIONS)}."


def get_edition(name: str) -> Edition:
    if name.lower() not in EDITIONS:
        raise InputError(f"There is no edition {name!r}. The editions are {', '.join(EDITIONS)}.")
    return EDITIONS[name.lower()]


def editions_named_by(case: str) -> tuple[str, ...]:
    """The editions that name a case like this, oldest first."""
    named = brats_case(case) or {}
    if task := named.get("task"):
        year, scan = named["year"], named["scan"]
        if f"{year}-{task}" in EDITIONS:
            return (f"{year}-{task}",)
        if task == "gli":  # The post-treatment scans of 2024 are numbered from 100.
            return ("2024-gli",) if int(scan) >= 100 else ("2023-gli",)
        return tuple(edition for edition in EDITIONS if edition.endswith(task))
    return (f"20{named['short_year']}",) if "short_year" in named else ("msd",) if named else ()


def candidate_editions(cases: Iterable[str]) -> list[Edition]:
    """The editions that fit the names of all cases, oldest first."""
    examples = {editions_named_by(case): case for case in cases}
    if () in examples:
        raise InputError(f"The name {examples[()]!r} does not tell the BraTS edition. {ASK_FOR_EDITION}")
    if all(EDITIONS[names[0]].labels is _UNTIL_2021 for names in examples):
        return [EDITIONS[max(examples)[0]]]
    if {("2023-gli",), ("2024-gli",)} == set(examples):  # 2025 joins the scans before and after treatment.
        return [EDITIONS["2025-gli"]]
    common = [edition for name, edition in EDITIONS.items() if all(name in names for names in examples)]
    if not common:
        found = "; ".join(f"{case} of {' or '.join(names)}" for names, case in examples.items())
        raise InputError(f"The cases are named after different editions: {found}. {ASK_FOR_EDITION}")
    return common


def edition_with_labels(candidates: Sequence[Edition], values: Collection[int]) -> Edition:
    """The oldest of the candidates that has all the label values found in a dataset."""
    found = set(values) - {0}
    fitting = [edition for edition in candidates if found <= set(edition.values)]
    # A 4 without any 3 is what a renamed copy of the older data looks like.
    if not fitting or (4 in found and 3 not in found and fitting[0].labels is _AFTER_SURGERY):
        names = " or ".join(edition.name for edition in candidates)
        raise InputError(
            f"The cases are named as in {names}, but their labels {sorted(found)} suggest another edition. "
            f"{ASK_FOR_EDITION}"
        )
    return fitting[0]
