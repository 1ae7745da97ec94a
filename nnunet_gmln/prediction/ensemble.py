"""The mean logits of all folds, mirrors and tiles. The folds stay on the device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from math import prod

import torch
from torch import Tensor, nn

from nnunet_gmln.errors import InputError
from nnunet_gmln.prediction.presets import Preset
from nnunet_gmln.prediction.rounding import FP32_TAKES_OVER, Rounds
from nnunet_gmln.prediction.tiles import TiledCase, Tiling
from nnunet_gmln.results.model import Model
from nnunet_gmln.runtime.choice import Report
from nnunet_gmln.runtime.inference import Inference, detach

Progress = Callable[[int, int], None]  # network passes done, and their total, for one case
Count = Callable[[int], None]
Axes = tuple[int, ...]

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
        passes = len(boxes) * len(self._networks) * len(self._mirrors)
        # A single case may turn out to need single precision, and then no trial would pay.
        first_round = len(boxes) * self._batch_size() if cases == 1 else 0
        self._inference.expect(cases * passes, before_a_trial=first_round)

        def on(place: torch.device) -> EnsembleOutput:
            done = 0

            def count(batch: int) -> None:
                nonlocal done
                done += batch
                if progress is not None and done <= passes:
                    progress(done, passes)

            case = TiledCase(tiling, boxes, image.to(place), self._background.to(place))
            return self._average(case, inside.to(place), count)

        output = None
        with suppress(torch.OutOfMemoryError):
            output = on(self._device)
        output = output or on(torch.device("cpu"))
        if not output.logits.isfinite().all():
            raise InputError(
                "the network's output is not finite; the model's weights or this scan are damaged"
            )
        return output

    def _average(self, case: TiledCase, inside: Tensor, count: Count) -> EnsembleOutput:
        size = self._batch_size()
        batches = [self._mirrors[first : first + size] for first in range(0, len(self._mirrors), size)]
        rounds = Rounds(len(self._networks), len(batches), inside, has_regions=self._has_regions)
        votes, rounded = torch.zeros_like(inside, dtype=torch.int16), []
        for fold, network in enumerate(self._networks):
            own = inside.new_zeros((), dtype=torch.float32)
            for mirrors in batches:
                predict = partial(self._mean_over_mirrors, network, mirrors, count)
                with nullcontext() if rounds.can_bear(fold, self._inference.dtype) else self._exactly():
                    logits = case.blend(predict)
                    dtype = self._inference.dtype
                rounds.add(logits, fold, dtype)
                rounded += [(fold, predict)] if dtype != torch.float32 else []
                own = logits.add_(own)
            votes += own.amax(0) > (0 if self._has_regions else own[0])
        if rounds.is_too_close_to_call():
            rounds.forget_half_precision(len(rounded))
            with self._exactly():
                for fold, predict in rounded:
                    rounds.add(case.blend(predict), fold, torch.float32)
        return EnsembleOutput(rounds.mean().cpu(), _pooled_dice(votes, len(self._networks)))

    def _exactly(self) -> AbstractContextManager[None]:
        return self._inference.in_single_precision(FP32_TAKES_OVER)

    def _batch_size(self) -> int:
        """A power of two, so that all batches of mirrors are alike."""
        fitting = max(1, min(self._largest_batch, self._batch_voxels // prod(self._patch)))
        return 1 << (fitting.bit_length() - 1)

    def _mean_over_mirrors(
        self, network: nn.Module, mirrors: list[Axes], count: Count, tile: Tensor
    ) -> Tensor:
        tile = tile.to(self._device)
        total, remaining = tile.new_zeros(self._outputs, *tile.shape[1:]), mirrors
        while remaining:
            batch = remaining[: self._batch_size()]
            try:
                outputs = self._inference(network, torch.stack([tile.flip(axes) for axes in batch]))
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self._largest_batch = len(batch) // 2
                continue
            for axes, output in zip(batch, outputs, strict=True):
                total.add_(output.flip(axes), alpha=1 / len(mirrors))
            remaining = remaining[len(batch) :]
            count(len(batch))
        return total


def _pooled_dice(votes: Tensor, masks: int) -> float | None:
    """A voxel that k masks hold lies in both masks of k (k - 1) ordered pairs, and in the first of k (masks - 1)."""
    if masks == 1:
        return None
    held = int(votes.sum())
    return int((votes * (votes - 1)).sum()) / (held * (masks - 1)) if held else 1.0
