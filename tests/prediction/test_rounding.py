"""Half precision is used only as far as it cannot change a mask, and little work is done twice for that."""

import pytest
import torch
from torch import nn

from nnunet_gmln.prediction import ensemble
from nnunet_gmln.prediction.rounding import Rounds
from nnunet_gmln.runtime import choice
from nnunet_gmln.runtime.paths import VARIABLE
from nnunet_gmln.runtime.verdicts import CACHE_VARIABLE
from tests.prediction.ensembles import predict

HALF, SINGLE = torch.bfloat16, torch.float32
SIDE = 24


class Echo(nn.Module):
    """Its logits are its input plus `shift`. In bf16 they are off by `error`: as much as ours at worst."""

    def __init__(self, calls, shift, error):
        super().__init__()
        self.calls, self.shift, self.error = calls, shift, error

    def forward(self, x):
        is_half = torch.is_autocast_enabled("cpu")
        self.calls.append(HALF if is_half else SINGLE)
        return x + self.shift + self.error * is_half


def logits_of(size, undecided=0, margin=0.001):
    values = torch.full((SIDE**3,), -8.0)
    values[:size], values[size : size + undecided] = 8, margin
    return values.view(1, SIDE, SIDE, SIDE).repeat(3, 1, 1, 1)


def run(image, shifts=(0,) * 5, **options):
    calls, options = [], {"mirror_axes": ()} | options
    networks = [Echo(calls, shift, -0.03 * (-1) ** fold) for fold, shift in enumerate(shifts)]
    output = predict(networks, image, patch=(SIDE,) * 3, **options)
    return output.logits, calls


@pytest.fixture(autouse=True)
def half_precision(monkeypatch):
    monkeypatch.setenv(VARIABLE, "bf16")
    monkeypatch.setattr(ensemble, "_CPU_BATCH_VOXELS", 1)


@pytest.mark.parametrize("has_regions", [True, False])
def test_undecided_voxels_count_against_the_size_of_their_region(has_regions):
    def is_close(size, undecided, dtype=HALF):
        logit = logits_of(size, undecided, -0.02)[:1]
        rounds = Rounds(1, 1, logit[0] != 0, has_regions=has_regions)
        rounds.add(logit if has_regions else torch.cat([-logit / 2, logit / 2]), 0, dtype)
        return rounds.is_too_close_to_call()

    assert is_close(25, 1) and is_close(0, 1) and is_close(1000, 30)
    assert not (is_close(25, 0) or is_close(0, 0) or is_close(1000, 10))
    assert not (is_close(25, 1, torch.float16) or is_close(25, 1, SINGLE))


@pytest.mark.parametrize(
    ("size", "undecided", "logit"), [(0, 1, 0.048), (0, 1, 0.1), (142, 2, 0.019), (88, 1, 0.025)]
)
def test_a_small_region_cannot_count_on_errors_that_are_small_or_cancel(size, undecided, logit):
    logits = logits_of(size, undecided, logit)
    rounds = Rounds(1, 1, logits[0] != 0, has_regions=True)
    rounds.add(logits, 0, HALF)
    assert rounds.is_too_close_to_call()


def test_a_clear_case_stays_in_half_precision():
    assert run(logits_of(1000))[1] == [HALF] * 5


@pytest.mark.parametrize(("folds", "mirror_axes", "rounds"), [(1, (), 1), (5, (), 5), (1, (0, 1, 2), 8)])
def test_a_delicate_case_wastes_one_round(folds, mirror_axes, rounds):
    image, log = logits_of(25, 5), []
    logits, calls = run(image, (0,) * folds, mirror_axes=mirror_axes, report=log.append)
    torch.testing.assert_close(logits, image)
    assert calls == [HALF] + [SINGLE] * rounds and "fp32 takes over" in log[-1]


def test_a_case_that_turns_delicate_in_its_last_round():
    image = logits_of(25, 5, margin=1.001)
    logits, calls = run(image, (0, 0, 0, 0, -5))
    torch.testing.assert_close(logits, image - 1)
    assert calls == [HALF] * 5 + [SINGLE] * 5


@pytest.mark.parametrize("seed", range(10))
def test_masks_stay_within_the_limit_whatever_their_size_and_sharpness(seed):
    torch.manual_seed(seed)
    share, slope = 10 ** (-3 * torch.rand(3, 1, 1, 1)) / 2, 10 ** (1 + 2 * torch.rand(()))
    image = ((share - torch.rand(3, SIDE, SIDE, SIDE)) * slope / share.sqrt()).clamp(-12, 12)
    ours, exact = run(image, (0,), mirror_axes=(0, 1, 2))[0].flatten(1) > 0, image.flatten(1) > 0
    assert (2 * (ours & exact).sum(1) >= 0.995 * (ours.sum(1) + exact.sum(1))).all()


@pytest.mark.parametrize(("undecided", "is_tried"), [(0, True), (5, False)])
def test_a_trial_waits_until_the_case_is_known_to_bear_half_precision(
    monkeypatch, tmp_path, undecided, is_tried
):
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(choice, "has_bf16", lambda _: True)
    monkeypatch.setattr(choice, "_guessed_seconds", lambda _: 100)
    calls = run(logits_of(25, undecided))[1]
    assert calls[:3] == [SINGLE, SINGLE, HALF] if is_tried else calls == [SINGLE] * 5
