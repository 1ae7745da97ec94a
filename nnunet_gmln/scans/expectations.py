"""What a dataset or a model expects of a scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from nnunet_gmln.scans.appearance import Appearance
from nnunet_gmln.scans.cases import channel_names
from nnunet_gmln.scans.names import MODALITIES, modality_of

_HUMAN_HEAD_MM = (110, 400)  # its longest side


@dataclass(frozen=True)
class Expectations:
    channels: tuple[str, ...] = MODALITIES
    brain: bool = True  # Whether the checks for brain MRI apply.
    skull_stripped: bool | None = True  # None accepts both.
    appearance: Appearance | None = None  # of the training scans
    longest_side_mm: float | None = None  # of a typical training scan, cropped
    coarsest_voxel_mm: float | None = None  # of the training scans
    channels_may_be_missing: bool = False
    trust: bool = False  # Turns each refusal for a scan's content into a flag.

    @classmethod
    def of_model(
        cls,
        dataset_json: Mapping[str, Any],
        use_mask_for_norm: Sequence[bool] = (),
        longest_side_mm: float | None = None,
    ) -> Self:
        """For a dataset that we did not import. `use_mask_for_norm`, from the plans, reveals skull stripping."""
        channels = channel_names(dataset_json)
        modalities = {modality_of(channel) for channel in channels}
        human = longest_side_mm is None or _HUMAN_HEAD_MM[0] < longest_side_mm < _HUMAN_HEAD_MM[1]
        stripped = human and None not in modalities and any(use_mask_for_norm)
        brain = stripped or (human and modalities == set(MODALITIES))
        return cls(channels, brain, stripped or None, longest_side_mm=longest_side_mm)
