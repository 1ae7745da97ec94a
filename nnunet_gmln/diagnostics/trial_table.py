"""The trials that training and prediction make, run anew for both networks and shown in full."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_gmln.architectures import NETWORKS
from nnunet_gmln.errors import InputError
from nnunet_gmln.runtime.choice import Report, Search, ruled_out
from nnunet_gmln.runtime.inference import Tiles
from nnunet_gmln.runtime.paths import RunPath, parse_words
from nnunet_gmln.runtime.setup import prepare_process
from nnunet_gmln.runtime.verdicts import Outcome
from nnunet_gmln.runtime.workload import Workload
from nnunet_gmln.trainers.named import TRAINERS
from nnunet_gmln.trainers.optimisers import build_optimiser
from nnunet_gmln.trainers.step import Learner
from nnunet_gmln.trainers.step_trial import TrainingStep
from nnunet_gmln.trainers.training_heads import add_training_heads

_CALLS_OF_A_JOB = 1000 * 250


@dataclass(frozen=True)
class Row:
    network: str
    job: str
    path: RunPath
    outcome: Outcome
    is_chosen: bool


def trial_rows(
    device: torch.device, patch_size: Sequence[int], only: Sequence[str], report: Report
) -> Iterator[Row]:
    """The workloads are those of a BraTS dataset, so later jobs with this patch size find their verdicts stored."""
    prepare_process(device)
    wanted = [parse_words(text, "--only") for text in only]
    for network in NETWORKS:
        for job, workload in workloads(network, device, patch_size):
            for word, reason in ruled_out(workload).items():
                if any(word in words for words in wanted):
                    raise InputError(f"--only names {word}, but {reason}.")
            report(f"{network}, {job}:")
            search = Search(workload, _CALLS_OF_A_JOB, report, anew=True)
            paths = [workload.plain.with_words(words) for words in wanted]
            choice = search.run(paths and [workload.plain, *paths])
            for path, outcome in search.tried.items():
                yield Row(network, job, path, outcome, path == choice.paths[0])


def workloads(name: str, device: torch.device, patch_size: Sequence[int]) -> Iterator[tuple[str, Workload]]:
    torch.manual_seed(0)
    network = NETWORKS[name](4, 3).to(device)
    images = F.interpolate(torch.randn(2, 4, 12, 12, 12), list(patch_size), mode="trilinear").to(device) * 2
    regions = torch.stack([images[:, 0] > level for level in (0.5, 1, 1.5)], 1)
    loss = DC_and_BCE_loss({}, {"batch_dice": False, "do_bg": True, "smooth": 1e-5, "ddp": False})
    labels = LabelManager({"background": 0, "whole": [1, 2, 3], "core": [1, 3], "enhancing": [3]}, [2, 1, 3])
    trained = deepcopy(network)
    has_heads = add_training_heads(trained)
    optimiser = build_optimiser(trained, TRAINERS[f"nnUNetTrainer{name}"].default_recipe)
    learner = Learner(trained, loss, optimiser, labels, has_training_heads=has_heads)
    yield "training", TrainingStep(learner, [images, regions])
    yield "prediction", Tiles(network.eval(), images[:1].clone())
