"""The mean logits of all folds, mirrors and tiles. The folds stay on the device."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from math import prod

import torch
from torch import Tensor, nn

from nnunet_gmln.errors import InputError
from nnunet_gmln.prediction.presets import Preset
from nnunet_gmln.prediction.rounding import is_too_close_to_call
from nnunet_gmln.prediction.tiles import Box, Tiling
from nnunet_gmln.results.model import Model
from nnunet_gmln.runtime.choice import Report
from nnunet_gmln.runtime.inference import Inference, detach

Progress = Callable[[int, int], None]  # network passes done, and their total, for one case

_CERTAIN_LOGIT = 20.0
_CPU_BATCH_VOXELS = 64**3  # beyond this a batch saves no time on a CPU
_GPU_BYTES_PER_VOXEL = 1024  # a first guess; running out of memory halves the batch


@dataclass(frozen=True)
class EnsembleOutput:
    """`fold_agreement` is the Dice between the folds' own foreground masks, pooled over all pairs of folds.

    It is 1 if all are empty, and None for one fold.
    """

    logits: Tensor
    fold_agreement: float | None


class Ensemble:
    def __init__(self, model: Model, preset: Preset, device: torch.device, report: Report) -> None:
        self._networks = [detach(model.network(fold)).to(device) for fold in model.folds]
        self._inference = Inference(report)
        self._preset, self._device = preset, device
        self._patch = tuple(model.configuration.patch_size)
        labels = model.plans.get_label_manager(model.description.dataset_json)
        self._outputs, self._has_regions = labels.num_segmentation_heads, labels.has_regions
        self._background = torch.full((self._outputs, 1, 1, 1), -_CERTAIN_LOGIT)
        self._background[0] *= 1 if labels.has_regions else -1
        axes = [axis + 1 for axis in model.description.mirror_axes if preset.mirroring]
        self._mirrors = [flipped for count in range(len(axes) + 1) for flipped in combinations(axes, count)]
        self._largest_batch = len(self._mirrors)
        self._batch_voxels = _CPU_BATCH_VOXELS
        if device.type == "cuda":
            self._batch_voxels = torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_PER_VOXEL

    @torch.inference_mode()
    def logits(
        self, image: Tensor, inside: Tensor, progress: Progress | None = None, cases: int = 1
    ) -> EnsembleOutput:
        """[channels, ...] -> [outputs, ...], both on the host. `inside` is nnU-Net's mask of non-zero voxels.

        `cases` counts this one and those still to come, over which a faster path can repay its start-up.
        """
        tiling = Tiling(tuple(image.shape[1:]), self._patch)
        boxes = tiling.fewest_boxes(inside) if self._preset.fewest_tiles else tiling.all_boxes()
        self._inference.expect(cases * len(boxes) * len(self._networks) * len(self._mirrors))
        output = self._mean_logits(image, tiling, boxes, progress)
        dtype = self._inference.dtype
        if dtype != torch.float32 and is_too_close_to_call(
            output.logits.flatten(1)[:, inside.flatten()], dtype, has_regions=self._has_regions
        ):
            with self._inference.in_single_precision(
                "A mask that half precision could change is made again in fp32."
            ):
                output = self._mean_logits(image, tiling, boxes, None)
        if not output.logits.isfinite().all():
            raise InputError(
                "the network's output is not finite; the model's weights or this scan are damaged"
            )
        return output

    def _mean_logits(
        self, image: Tensor, tiling: Tiling, boxes: list[Box], progress: Progress | None
    ) -> EnsembleOutput:
        with suppress(torch.OutOfMemoryError):
            return self._accumulate(image, tiling, boxes, self._device, progress)
        return self._accumulate(image, tiling, boxes, torch.device("cpu"), progress)

    def _accumulate(
        self, image: Tensor, tiling: Tiling, boxes: list[Box], place: torch.device, progress: Progress | None
    ) -> EnsembleOutput:
        image, weights = tiling.pad(image.to(place)), tiling.weights(place)
        total, total_weight = (
            image.new_zeros(self._outputs, *image.shape[1:]),
            image.new_zeros(image.shape[1:]),
        )
        votes = torch.zeros_like(total_weight, dtype=torch.int16)
        passes = len(self._networks) * len(self._mirrors)
        done = 0

        def count(batch: int) -> None:
            nonlocal done
            done += batch
            if progress is not None:
                progress(done, passes * len(boxes))

        for box in boxes:
            total_weight[box] += weights
        for network in self._networks:
            fold = torch.zeros_like(total)
            for box in boxes:
                summed = self._sum_over_mirrors(network, image[:, *box].to(self._device), count)
                fold[:, *box].addcmul_(summed.to(place), weights)
            votes += fold.amax(0) > (0 if self._has_regions else fold[0])
            total += fold
        mean = total.div_(total_weight * passes).where(total_weight > 0, self._background.to(place))
        return EnsembleOutput(
            tiling.crop(mean).cpu(), _pooled_dice(tiling.crop(votes[None]), len(self._networks))
        )

    def _sum_over_mirrors(self, network: nn.Module, tile: Tensor, count: Callable[[int], None]) -> Tensor:
        total, remaining = tile.new_zeros(self._outputs, *tile.shape[1:]), self._mirrors
        while remaining:
            fitting = max(1, min(self._largest_batch, self._batch_voxels // prod(tile.shape[1:])))
            batch = remaining[
                : 1 << (fitting.bit_length() - 1)
            ]  # a power of two, so that all batches are alike
            try:
                outputs = self._inference(network, torch.stack([tile.flip(axes) for axes in batch]))
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self._largest_batch = len(batch) // 2
                continue
            for axes, output in zip(batch, outputs, strict=True):
                total += output.flip(axes)
            remaining = remaining[len(batch) :]
            count(len(batch))
        return total


def _pooled_dice(votes: Tensor, masks: int) -> float | None:
    """A voxel that k masks hold lies in both masks of k (k - 1) ordered pairs, and in the first of k (masks - 1)."""
    if masks == 1:
        return None
    held = int(votes.sum())
    return int((votes * (votes - 1)).sum()) / (held * (masks - 1)) if held else 1.0
