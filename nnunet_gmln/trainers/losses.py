"""nnU-Net's loss and online Dice counts, in forms that never wait for the device."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn


def build_loss(
    labels: LabelManager,
    scales: Sequence[object] | None,
    *,
    batch_dice: bool,
    over_ranks: bool,
    trains_last_head: bool,
) -> nn.Module:
    """Stock's Dice and cross-entropy, for one head or for one at each of `scales`."""
    dice = {"batch_dice": batch_dice, "do_bg": labels.has_regions, "smooth": 1e-5, "ddp": over_ranks}
    if labels.has_regions:
        loss = DC_and_BCE_loss(
            {}, dice, use_ignore_label=labels.has_ignore_label, dice_class=MemoryEfficientSoftDiceLoss
        )
    else:
        loss = DC_and_CE_loss(
            dice, {}, ignore_label=labels.ignore_label, dice_class=MemoryEfficientSoftDiceLoss
        )
        loss = PartlyLabelledLoss(loss) if labels.has_ignore_label else loss
    if scales is None:
        return loss
    return DeepSupervisionWrapper(loss, head_weights(len(scales), trains_last_head=trains_last_head))


def head_weights(heads: int, *, trains_last_head: bool) -> list[float]:
    weights = [0.5**level for level in range(heads)]
    if not trains_last_head and heads > 1:
        weights[-1] = 0  # as stock does
    return [weight / sum(weights) for weight in weights]


class PartlyLabelledLoss(nn.Module):
    """`DC_and_CE_loss` with an ignore label, which asks the device whether any voxel is labelled."""

    def __init__(self, stock: DC_and_CE_loss) -> None:
        super().__init__()
        self.dice = stock.dc
        self.ignore_label = stock.ignore_label

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        labelled = target != self.ignore_label
        entropies = F.cross_entropy(
            logits, target[:, 0].long(), ignore_index=self.ignore_label, reduction="none"
        )
        return entropies.sum() / labelled.sum().clamp(min=1) + self.dice(
            logits, target * labelled, loss_mask=labelled
        )


def confusion_counts(logits: Tensor, target: Tensor, labels: LabelManager) -> Tensor:
    """[3, regions or foreground labels]: true positives, false positives and false negatives."""
    if labels.has_regions:
        predicted, true = logits > 0, target[:, : logits.shape[1]].bool()
    else:
        foreground = torch.arange(1, logits.shape[1], device=logits.device).view(1, -1, 1, 1, 1)
        predicted, true = logits.argmax(1, keepdim=True) == foreground, target == foreground
    if labels.has_ignore_label:
        labelled = ~target[:, -1:].bool() if labels.has_regions else target != labels.ignore_label
        predicted, true = predicted & labelled, true & labelled
    hits, predictions, truths = (mask.sum((0, 2, 3, 4)) for mask in (predicted & true, predicted, true))
    return torch.stack([hits, predictions - hits, truths - hits])
