"""HMNet with a loss of your own: nnU-Net's, plus a term that punishes missed voxels more than false ones.

nnunet-gmln crossval 501 --module examples/custom_loss.py --contenders hmnet,tversky=TverskyTrainer
"""

from torch import Tensor, nn

from nnunet_gmln.trainers import nnUNetTrainerHMNet


class WithTversky(nn.Module):
    """For a dataset of regions, such as BraTS: logits and targets are both [batch, regions, D, H, W]."""

    def __init__(self, base: nn.Module, weight_of_misses: float = 0.7) -> None:
        super().__init__()
        self.base, self.weight_of_misses = base, weight_of_misses

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        probabilities, voxels = logits.sigmoid(), (2, 3, 4)
        hits = (probabilities * target).sum(voxels)
        misses, false_alarms = target.sum(voxels) - hits, probabilities.sum(voxels) - hits
        errors = self.weight_of_misses * misses + (1 - self.weight_of_misses) * false_alarms
        return self.base(logits, target) - ((hits + 1) / (hits + errors + 1)).mean()


class TverskyTrainer(nnUNetTrainerHMNet):
    def _build_loss(self) -> nn.Module:
        return WithTversky(super()._build_loss())
