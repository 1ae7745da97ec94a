"""Ensembles of any networks, without a model on disk."""

from types import SimpleNamespace

import torch

from nnunet_gmln.prediction.ensemble import Ensemble
from nnunet_gmln.prediction.presets import preset_named


def predict(networks, image, *, has_regions=True, patch=(8, 8, 8), mirror_axes=(0, 2), report=print):
    labels = SimpleNamespace(num_segmentation_heads=3, has_regions=has_regions)
    model = SimpleNamespace(
        network=networks.__getitem__,
        folds=range(len(networks)),
        configuration=SimpleNamespace(patch_size=patch),
        plans=SimpleNamespace(get_label_manager=lambda _: labels),
        description=SimpleNamespace(dataset_json={}, mirror_axes=mirror_axes),
    )
    return Ensemble(model, preset_named("exact"), torch.device("cpu"), report).logits(image, image[0] != 0)
