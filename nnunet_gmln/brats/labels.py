"""Reads label maps and translates their values."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.grid import Grid
from nnunet_gmln.scans.volumes import Volume, read_volume

_MAX_LABEL = 2**16 - 1
_ROUNDING = 1e-3  # Labels saved as scaled integers come back slightly off.


def parse_relabel(text: str | None) -> dict[int, int]:
    """Reads "1:3,2:1,3:2" as simultaneous substitutions."""
    if text is None:
        return {}
    if not re.fullmatch(r" *\d{1,4} *: *\d{1,4} *(, *\d{1,4} *: *\d{1,4} *)*", text):
        raise InputError(f"--relabel takes pairs old:new, such as 1:3,2:1,3:2, not {text!r}.")
    pairs = [(int(old), int(new)) for old, new in (pair.split(":") for pair in text.split(","))]
    if len(dict(pairs)) < len(pairs) or dict(pairs).get(0):
        raise InputError(f"--relabel {text} maps a value twice, or maps the background.")
    return dict(pairs)


def read_labels(path: Path) -> Volume:
    volume = read_volume(path)
    return replace(volume, voxels=as_labels(volume.voxels, str(path)))


def as_labels(voxels: np.ndarray, source: str) -> np.ndarray:
    """The voxels as unsigned integers, if that is what they hold."""
    if voxels.dtype == np.uint8:
        return voxels
    marked = voxels != 0
    values = voxels[marked].astype(np.float64)
    rounded = np.rint(values)
    valid = (np.abs(values - rounded) <= _ROUNDING) & (rounded >= 0) & (rounded <= _MAX_LABEL)
    if not valid.all():
        raise InputError(f"{source}: is not a label map, as it holds the value {values[~valid][0]:g}")
    labels = np.zeros(voxels.shape, np.min_scalar_type(int(rounded.max(initial=0))))
    labels[marked] = rounded
    return labels


def count_labels(labels: np.ndarray) -> dict[int, int]:
    """The number of voxels of each value but 0."""
    return {value: int(count) for value, count in enumerate(np.bincount(labels[labels != 0])) if count}


def translate(labels: np.ndarray, table: Mapping[int, int]) -> np.ndarray:
    """Substitutes all values at once. Those not in the table stay."""
    changes = {old: new for old, new in table.items() if old != new}
    if not changes:
        return labels
    translated = labels.astype(np.promote_types(labels.dtype, np.min_scalar_type(max(changes.values()))))
    for old, new in changes.items():
        translated[labels == old] = new
    return translated


def with_relabel(table: Mapping[int, int], relabel: Mapping[int, int]) -> dict[int, int]:
    """The table that has the effect of `relabel` followed by `table`."""
    known = {0: 0, **table}
    if unknown := set(relabel.values()) - set(known):
        raise InputError(
            f"--relabel maps to {min(unknown)}, but the labels are {sorted(known)}. Check --edition."
        )
    return {**table, **{old: known[new] for old, new in relabel.items()}}


def check_values(labels: np.ndarray, allowed: Collection[int], source: str, owner: str, fix: str) -> None:
    if unknown := sorted(set(count_labels(labels)) - set(allowed)):
        listed = ", ".join(map(str, unknown[:8])) + (", ..." if len(unknown) > 8 else "")
        known = ", ".join(map(str, sorted({0, *allowed})))
        raise InputError(f"{source}: holds label {listed}, which {owner} lacks (it has {known}); {fix}")


def on_grid(label: Volume, grid: Grid, source: str, partner: str, *, trust_voxel_order: bool) -> np.ndarray:
    """The label's voxels in the storage order of `grid`, which its header must match unless waived."""
    if label.grid.matches(grid):
        return label.grid.reorder(label.voxels, grid)
    same_size = label.grid.size == grid.size
    if same_size and trust_voxel_order:
        return label.voxels
    fix = "; if the voxel arrays line up as stored, give --trust-voxel-order" if same_size else ""
    raise InputError(
        f"{source}: its header puts it on another grid ({label.grid}) than {partner} ({grid}){fix}"
    )
