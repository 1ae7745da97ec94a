"""BraTS post-processing: small lesions go, and a trace of enhancing tumour becomes core."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import cc3d
import numpy as np

from nnunet_gmln.brats.editions import Tissue
from nnunet_gmln.brats.record import Record
from nnunet_gmln.errors import InputError

POSTPROCESSING_FILE = "brats_postprocessing.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Postprocessing:
    """Volumes below a threshold are changed, so the defaults change nothing."""

    min_lesion_ml: float = 0.0  # of a connected part of the whole tumour; the largest always stays
    min_enhancing_ml: float = 0.0  # of all enhancing tumour that is left

    def apply(self, mask: np.ndarray, record: Record, voxel_ml: float) -> np.ndarray:
        """For a 3-D mask in nnU-Net's labels, which is left as it is."""
        return next(distinct_outcomes([self], mask, record, voxel_ml))[0]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, content: Any) -> Self:
        if not isinstance(content, Mapping) or "format_version" not in content:
            raise InputError(f"{POSTPROCESSING_FILE} is damaged. Run `nnunet-gmln compare` again.")
        if content["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{POSTPROCESSING_FILE} has format version {content['format_version']}, and this nnunet-gmln "
                f"reads version {FORMAT_VERSION}. Upgrade nnunet-gmln."
            )
        thresholds: dict[str, Any] = {key: content.get(key) for key in asdict(cls())}
        for key, value in thresholds.items():
            if type(value) not in (int, float) or not 0 <= value < math.inf:
                raise InputError(
                    f"{POSTPROCESSING_FILE}: {key} must be a volume of 0 or more, not {value!r}."
                )
        return cls(**thresholds)

    def __str__(self) -> str:
        return f"lesions under {self.min_lesion_ml:g} ml, enhancing tumour under {self.min_enhancing_ml:g} ml"


def distinct_outcomes(
    candidates: Sequence[Postprocessing], mask: np.ndarray, record: Record, voxel_ml: float
) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Each different mask that the candidates make, with the indices of those that make it."""
    stored = {own: value for value, own in record.edition_labels.items()}
    by_tissue = {tissue: stored[value] for tissue, value in record.edition.labels.items()}
    enhancing, core = by_tissue.get(Tissue.ENHANCING, 0), by_tissue.get(Tissue.NECROSIS, 0)
    tumour = np.zeros(mask.shape, bool)
    for value in record.edition.region("WT"):
        tumour |= mask == stored[value]
    voxels = np.flatnonzero(tumour)
    lesion_of = cc3d.connected_components(tumour, connectivity=26).take(voxels)
    sizes = np.bincount(lesion_of, minlength=1)
    lesion_ml = np.where(sizes == sizes.max(), math.inf, sizes * voxel_ml)
    is_enhancing = mask.take(voxels) == enhancing
    enhancing_voxels = np.bincount(lesion_of[is_enhancing], minlength=len(sizes))

    groups: dict[tuple[int, bool], list[int]] = {}
    for index, candidate in enumerate(candidates):
        stays = lesion_ml >= candidate.min_lesion_ml
        is_trace = 0 < enhancing_voxels[stays].sum() * voxel_ml < candidate.min_enhancing_ml
        groups.setdefault((int(sizes[stays].sum()), bool(is_trace)), []).append(index)
    for (_, is_trace), indices in groups.items():
        outcome = mask.copy()
        if is_trace:
            outcome.put(voxels[is_enhancing], core)
        outcome.put(voxels[lesion_ml[lesion_of] < candidates[indices[0]].min_lesion_ml], 0)
        yield outcome, indices
