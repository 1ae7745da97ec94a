"""How well the folds' own masks agree, against each fold run by itself."""

from itertools import combinations

import pytest
import torch
from torch import nn

from tests.prediction.ensembles import predict


@pytest.mark.parametrize("has_regions", [True, False])
def test_it_is_the_dice_pooled_over_pairs_of_folds(has_regions):
    torch.manual_seed(0)
    networks, image = [nn.Conv3d(2, 3, 3, padding=1) for _ in range(3)], torch.randn(2, 13, 5, 9)
    alone = [predict([network], image, has_regions=has_regions) for network in networks]
    masks = [(one.logits > 0).any(0) if has_regions else one.logits.argmax(0) > 0 for one in alone]
    both = sum(2 * (a & b).sum() for a, b in combinations(masks, 2))
    sizes = sum(a.sum() + b.sum() for a, b in combinations(masks, 2))

    together = predict(networks, image, has_regions=has_regions)
    assert together.fold_agreement == pytest.approx(float(both / sizes)) and together.fold_agreement < 0.95
    torch.testing.assert_close(together.logits, sum(one.logits for one in alone) / 3)
    assert alone[0].fold_agreement is None
    assert predict(networks[:1] * 2, image, has_regions=has_regions).fold_agreement == 1


def test_folds_that_all_find_nothing_agree():
    network = nn.Conv3d(2, 3, 1)
    nn.init.constant_(network.bias, -100)
    assert predict([network] * 2, torch.rand(2, 8, 8, 8)).fold_agreement == 1
