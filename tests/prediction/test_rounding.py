"""A mask that half precision could change is made in single precision."""

import pytest
import torch

from nnunet_gmln.prediction import Segmenter, ensemble
from nnunet_gmln.prediction.rounding import is_too_close_to_call
from nnunet_gmln.runtime.paths import VARIABLE


@pytest.mark.parametrize("has_regions", [True, False])
def test_undecided_voxels_count_against_the_size_of_their_region(has_regions):
    def is_close(size, undecided, dtype=torch.bfloat16):
        logit = torch.tensor([8.0] * size + [-0.005] * undecided + [-8.0] * 5000)
        logits = logit[None] if has_regions else torch.stack([-logit / 2, logit / 2])
        return is_too_close_to_call(logits, dtype, has_regions=has_regions)

    assert is_close(25, 1) and is_close(0, 1) and is_close(1000, 30)
    assert not (is_close(25, 0) or is_close(0, 0) or is_close(1000, 10) or is_close(25, 1, torch.float16))


def test_such_a_case_gets_the_logits_of_single_precision(lab, monkeypatch):
    image, log = torch.randn(4, 16, 16, 20, generator=torch.Generator().manual_seed(0)), []

    def logits(precision, is_close):
        monkeypatch.setenv(VARIABLE, precision)
        monkeypatch.setattr(ensemble, "is_too_close_to_call", lambda *_, **__: is_close)
        return (
            Segmenter(lab.model(), preset="fast", report=log.append)
            ._ensemble.logits(image, image[0] != 0)
            .logits
        )

    exact, half = logits("fp32", False), logits("bf16", False)
    assert 0 < (half - exact).norm() < 0.05 * exact.norm()
    assert torch.equal(logits("bf16", True), exact) and "again in fp32" in log[-1]
