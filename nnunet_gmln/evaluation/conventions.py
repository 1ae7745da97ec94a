"""Works out what the values in a label file mean, from the dataset.json that nnU-Net leaves near it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nnunet_gmln.brats.editions import Edition, Tissue
from nnunet_gmln.brats.record import Record
from nnunet_gmln.files import read_json
from nnunet_gmln.results.basis import labels_of

# How many levels above such a folder nnU-Net keeps dataset.json.
_DEPTHS = {"labelsTr": 1, "labelsTs": 1, "gt_segmentations": 1, "postprocessed": 1, "validation": 2}

_LABEL_NAMES = (
    (r"necro|non.?enh|^(ncr|netc?)\b", Tissue.NECROSIS),
    (r"edema|^(ed|snfh)$", Tissue.OEDEMA),
    (r"enhanc|^et$", Tissue.ENHANCING),
    (r"cavity|^rc$", Tissue.CAVITY),
    (r"cyst|^cc$", Tissue.CYST),
)
# A region is painted with the label of the tissue that no later region covers.
_REGION_NAMES = (*_LABEL_NAMES, (r"whole|^wt$", Tissue.OEDEMA), (r"core|^tc$", Tissue.NECROSIS))


@dataclass(frozen=True)
class Convention:
    source: str  # for messages
    tissues: Mapping[int, Tissue]  # by stored value; empty if these are not BraTS labels
    edition: Edition | None = None
    regions: Mapping[str, tuple[int, ...]] | None = None  # as a dataset.json declares them
    ignore: int | None = None

    @classmethod
    def of_edition(cls, edition: Edition) -> Self:
        return cls(
            f"edition {edition.name}", {value: tissue for tissue, value in edition.labels.items()}, edition
        )

    @classmethod
    def of_dataset(cls, path: Path) -> Self | None:
        """None unless `path` is an nnU-Net dataset.json; the Decathlon's has the same name."""
        content = read_json(path, dict)
        if not isinstance(content.get("labels"), dict) or "background" not in content["labels"]:
            return None
        declared = {name: tuple(values) for name, values in labels_of(content).items()}
        ignore = declared.pop("ignore", (None,))[0]
        regions = {name: values for name, values in declared.items() if any(values)}
        if record := Record.of(content):
            # Only 4 and 3 differ, so masks that are already in the edition's values are unambiguous.
            own = cls.of_edition(record.edition).tissues
            tissues = {**own, **{stored: own[value] for stored, value in record.edition_labels.items()}}
            return cls(str(path), tissues, record.edition, regions, ignore)
        return cls(
            str(path), _named_tissues(regions, content.get("regions_class_order")), None, regions, ignore
        )

    @classmethod
    def near(cls, folder: Path) -> Self | None:
        """That of the label files in `folder`, if nnU-Net wrote them."""
        for holder in (folder, *folder.parents[: _DEPTHS.get(folder.name, 0)]):
            if (holder / "dataset.json").is_file():
                return cls.of_dataset(holder / "dataset.json")
        return None

    def table_to(self, edition: Edition | None) -> dict[int, int]:
        """From stored values to the edition's; with no edition, the declared values unchanged."""
        if edition is None:
            return {value: value for values in (self.regions or {}).values() for value in values}
        return edition.values_for(self.tissues)


def _named_tissues(regions: Mapping[str, tuple[int, ...]], painted: list[int] | None) -> dict[int, Tissue]:
    nested = any(len(values) > 1 for values in regions.values())
    values = painted or [] if nested else [values[0] for values in regions.values()]
    tissues = {}
    for name, value in zip(regions, values, strict=False):
        for pattern, tissue in _REGION_NAMES if nested else _LABEL_NAMES:
            if re.search(pattern, name, re.IGNORECASE):
                tissues[value] = tissue
                break
    # Stock converters fill the gap in 1, 2, 4 with a label that never occurs.
    used = [name for name in regions if name.lower() not in ("empty", "unused")]
    is_brats = len(tissues) == len(used) and {Tissue.NECROSIS, Tissue.OEDEMA, Tissue.ENHANCING} <= set(
        tissues.values()
    )
    return tissues if is_brats else {}
