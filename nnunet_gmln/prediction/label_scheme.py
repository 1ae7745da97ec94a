"""The values that masks are written with, and what they mean."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nnunet_gmln.brats.editions import get_edition
from nnunet_gmln.brats.labels import count_labels
from nnunet_gmln.brats.record import Record
from nnunet_gmln.errors import InputError
from nnunet_gmln.results.basis import labels_of
from nnunet_gmln.scans.overlay import label_colour

NNUNET_LABELS = "nnunet"

Regions = Mapping[str, list[int]]


@dataclass(frozen=True)
class LabelScheme:
    table: Mapping[int, int]  # from nnU-Net's values to the written ones
    names: Mapping[int, str]  # by written value
    regions: Regions  # in written values
    edition: str | None

    @classmethod
    def of(cls, dataset_json: Mapping[str, Any], wanted: str | None = None) -> Self:
        """`wanted` is an edition or NNUNET_LABELS. By default, the labels are those of the training data."""
        declared = {
            name: values
            for name, values in labels_of(dataset_json).items()
            if name not in ("background", "ignore")
        }
        painted = dataset_json.get("regions_class_order") or [values[0] for values in declared.values()]
        names = dict(zip(map(int, painted), declared, strict=False))
        table, edition = {value: value for values in (*declared.values(), names) for value in values}, None
        if record := Record.of(dataset_json):
            tissue_of = {value: tissue for tissue, value in record.edition.labels.items()}
            tissues = {stored: tissue_of[own] for stored, own in record.edition_labels.items()}
            if wanted != NNUNET_LABELS:
                target = get_edition(wanted) if wanted else record.edition
                table, edition = target.values_for(tissues), target.name
                if table.keys() != tissues.keys():
                    raise InputError(
                        f"Edition {target.name} has no labels for those of {record.edition.name}."
                    )
                tissues = {
                    value: tissue for tissue, value in target.labels.items() if value in table.values()
                }
            names = {value: str(tissue) for value, tissue in tissues.items()}
        elif wanted not in (None, NNUNET_LABELS):
            raise InputError(
                "Only a model whose dataset came from `nnunet-gmln import` can write an edition's labels."
            )
        regions = {
            name: sorted({table[value] for value in values} - {0}) for name, values in declared.items()
        }
        return cls(table, dict(sorted(names.items())), regions, edition)

    @property
    def is_nnunets(self) -> bool:
        return all(stored == written for stored, written in self.table.items())

    def colour_tables(self) -> dict[str, str]:
        """By file name. The two viewers read different formats."""
        snap, slicer = ['0 0 0 0 0 0 0 "background"'], ["0 background 0 0 0 0"]
        for value, name in self.names.items():
            colour, words = (
                " ".join(map(str, bytes.fromhex(label_colour(value)[1:]))),
                name.replace('"', "").split(),
            )
            snap.append(f'{value} {colour} 1 1 1 "{" ".join(words)}"')
            slicer.append(f"{value} {'_'.join(words)} {colour} 255")
        return {
            "colours_itksnap.txt": "\n".join(["# ITK-SnAP Label Description File", *snap, ""]),
            "colours_slicer.ctbl": "\n".join(["# Color table file", *slicer, ""]),
        }


def volumes_ml(mask: np.ndarray, regions: Regions, voxel_ml: float) -> dict[str, float]:
    counts = count_labels(mask)
    return {
        name: voxel_ml * sum(counts.get(value, 0) for value in values) for name, values in regions.items()
    }
