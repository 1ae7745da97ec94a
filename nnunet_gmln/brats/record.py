"""What an imported dataset says about itself in dataset.json, which nnU-Net copies to its results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from nnunet_gmln.brats.editions import Edition, Tissue, get_edition
from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.appearance import Appearance

KEY = "nnunet_gmln"
FORMAT_VERSION = 1

# nnU-Net paints regions in this order, each with the label of the tissue that no later region covers.
_TRAINED_REGIONS = (
    ("whole_tumor", "WT", Tissue.OEDEMA),
    ("tumor_core", "TC", Tissue.NECROSIS),
    ("enhancing_tumor", "ET", Tissue.ENHANCING),
    ("cystic_component", "CC", Tissue.CYST),
    ("resection_cavity", "RC", Tissue.CAVITY),
    ("gross_tumor_volume", "GTV", Tissue.TARGET),
)


def consecutive_labels(edition: Edition) -> dict[int, int]:
    """From the edition's values to nnU-Net's. Only the 4 of 2017 to 2021 changes, to 3."""
    return {value: index for index, value in enumerate(edition.values, start=1)}


@dataclass(frozen=True)
class Record:
    edition: Edition
    edition_labels: Mapping[int, int]  # from nnU-Net's values to the edition's
    skull_stripped: bool | None  # None: some training scans were, and some were not
    patients: Mapping[str, str]  # by case
    appearance: Appearance | None = None  # The first release did not learn it.

    @classmethod
    def of(cls, dataset_json: Mapping[str, Any]) -> Self | None:
        """None for a dataset that `nnunet-gmln import` did not write."""
        if KEY not in dataset_json:
            return None
        stored = dataset_json[KEY]
        try:
            if stored["format_version"] != FORMAT_VERSION:
                raise InputError(
                    f"The dataset has format version {stored['format_version']}, and this nnunet-gmln reads "
                    f"version {FORMAT_VERSION}. Upgrade nnunet-gmln."
                )
            labels = {int(value): own for value, own in stored["edition_labels"].items()}
            edition = get_edition(stored["edition"])
            appearance = Appearance.from_json(stored["appearance"]) if "appearance" in stored else None
            return cls(edition, labels, stored["skull_stripped"], stored.get("patients", {}), appearance)
        except InputError:
            raise
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"The entry {KEY!r} of dataset.json is damaged ({error!r}).") from error


def describe_dataset(
    edition: Edition,
    training_cases: int,
    *,
    skull_stripped: bool | None,
    patients: Mapping[str, str],
    channels: Sequence[str] = (),
    appearance: Appearance | None = None,
) -> dict[str, Any]:
    """The content of dataset.json."""
    stored = consecutive_labels(edition)
    regions = [region for region in _TRAINED_REGIONS if region[2] in edition.labels]
    return {
        "channel_names": {str(index): name for index, name in enumerate(channels or edition.channels)},
        "labels": {"background": 0}
        | {name: [stored[value] for value in edition.region(region)] for name, region, _ in regions},
        "regions_class_order": [stored[edition.labels[tissue]] for _, _, tissue in regions],
        "numTraining": training_cases,
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "SimpleITKIOWithReorient",
        KEY: {
            "format_version": FORMAT_VERSION,
            "edition": edition.name,
            "edition_labels": {str(new): old for old, new in stored.items()},
            "skull_stripped": skull_stripped,
            "patients": dict(patients),
        }
        | ({"appearance": appearance.to_json()} if appearance else {}),
    }
