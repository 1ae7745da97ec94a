"""What a fold is trained from, in a form that can be stored and compared."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from isal import igzip, isal_zlib

from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.plans_file import configuration_of
from nnunet_gmln.plans_templates.recipe import PLANS_KEY
from nnunet_gmln.scans.cases import channel_names

Setup = dict[str, Any]

INTENSITIES = "foreground_intensity_properties_per_channel"
_OF_THE_PLANS = ("transpose_forward", "image_reader_writer", "label_manager")
_WITHOUT_EFFECT = ("inherits_from", "next_stage", "median_image_size_in_voxels")
# The weights are wrong under other values of these. The rest, such as the patch, may be changed for prediction.
BOUND_TO_THE_WEIGHTS = (
    *("channels", "labels", "architecture", "channel_dropout", "transpose_forward", "spacing"),
    *("preprocessor_name", "normalization_schemes", "use_mask_for_norm", INTENSITIES),
)


@dataclass(frozen=True)
class Basis:
    setup: Setup
    training: Mapping[str, str | None]  # by case, the digest of its label; None where there was no such file
    validation: Mapping[str, str | None]

    @property
    def leaked(self) -> list[str]:
        return sorted(self.training.keys() & self.validation.keys())

    def case_changes(self, other: "Basis") -> list[str]:
        """A validation case's label is not among them, since the weights do not depend on it."""
        odd = {
            "other training cases": self.training.keys() ^ other.training.keys(),
            "other validation cases": self.validation.keys() ^ other.validation.keys(),
            "other labels of training cases": relabelled(self.training, other.training),
        }
        return [f"{what} ({some_of(cases)})" for what, cases in odd.items() if cases]


def relabelled(before: Mapping[str, str | None], now: Mapping[str, str | None]) -> list[str]:
    return [case for case, digest in before.items() if digest and now.get(case) not in (None, digest)]


def some_of(cases: Collection[str]) -> str:
    return min(cases) + (f" and {len(cases) - 1} more" if len(cases) > 1 else "")


def setup_of(plans: Mapping[str, Any], configuration: str, dataset_json: Mapping[str, Any]) -> Setup:
    """The channels, the labels, and the plans with what the configuration inherits, as JSON would hold them."""
    planned = configuration_of(plans, configuration)
    labels = labels_of(dataset_json)
    has_regions = any(len(values) > 1 for values in labels.values())  # whose order is that of the outputs
    setup = {
        "channels": channel_names(dataset_json),
        "labels": list(labels.items()) if has_regions else sorted(labels.items()),
        "regions_class_order": dataset_json.get("regions_class_order"),
        "channel_dropout": plans.get(PLANS_KEY, {}).get("training", {}).get("channel_dropout", 0),
        **{key: plans.get(key) for key in _OF_THE_PLANS},
        **{key: value for key, value in planned.items() if key not in _WITHOUT_EFFECT},
    }
    if "CTNormalization" in planned.get("normalization_schemes", ()):
        setup[INTENSITIES] = plans[INTENSITIES]
    return json.loads(json.dumps(setup, default=lambda number: number.tolist()))


def labels_of(dataset_json: Mapping[str, Any]) -> dict[str, list[int]]:
    """The values of each label or region."""
    labels = {}
    for name, value in dataset_json.get("labels", {}).items():
        try:
            labels[name] = list(map(int, value if isinstance(value, list | tuple) else [value]))
        except (ValueError, TypeError, OverflowError):
            raise InputError(
                f"The label {name!r} of dataset.json is {value}, and not a whole number."
            ) from None
    return labels


def setup_changes(before: Setup, now: Setup, keys: Iterable[str] = ()) -> list[str]:
    """As text, since NaN does not equal itself."""
    return [
        key
        for key in keys or before | now
        if json.dumps(before.get(key), sort_keys=True) != json.dumps(now.get(key), sort_keys=True)
        and before.get(key) != now.get(key)
    ]


def label_digest(path: Path) -> str | None:
    """Of the content, so that compressing a file again changes nothing."""
    if not path.is_file():
        return None
    status = path.stat()
    return _digest(path, status.st_size, status.st_ctime_ns, status.st_mtime_ns)


@cache
def _digest(path: Path, *_state: int) -> str:
    content = path.read_bytes()
    try:
        content = igzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, isal_zlib.error):  # type: ignore[misc]
        raise InputError(f"{path} is cut short or damaged.") from None
    return f"{isal_zlib.crc32(content):08x}"
