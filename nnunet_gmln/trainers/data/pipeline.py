"""Builds a trainer's two loaders: ours, on the device, or nnU-Net's own with seeded batches."""

import random
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from torch.utils.data import DataLoader, Dataset

from nnunet_gmln.plans_templates.recipe import Recipe
from nnunet_gmln.trainers.data.augmentation import Augmentation, DeviceTransform
from nnunet_gmln.trainers.data.cache import CaseCache
from nnunet_gmln.trainers.data.loader import DeviceLoader
from nnunet_gmln.trainers.data.sampling import PatchSampler
from nnunet_gmln.trainers.data.targets import Targets


def device_loaders(
    trainer: nnUNetTrainer, recipe: Recipe, transforms: Sequence[DeviceTransform]
) -> tuple[DeviceLoader, DeviceLoader]:
    """For training and validation, from the same facts of the trainer that stock's loaders use."""
    configuration, labels = trainer.configuration_manager, trainer.label_manager
    patch = tuple(configuration.patch_size)
    rotation, in_plane, window, mirror_axes = (
        trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    )
    augmentation = Augmentation(
        mirror_axes=tuple(mirror_axes or ()),
        rotation=rotation,
        in_plane=in_plane,
        masked_channels=tuple(np.flatnonzero(configuration.use_mask_for_norm).tolist()),
        transforms=tuple(transforms),
    )
    if recipe.augmentation == "mirror_rotate":
        augmentation = augmentation.with_mirroring_and_small_rotations_only()
    training, validation = trainer.get_tr_and_val_datasets()
    # Half precision is enough for normalised intensities, but not for raw ones.
    is_raw = "NoNormalization" in configuration.normalization_schemes
    cache = CaseCache(training, trainer.device, torch.float32 if is_raw else torch.float16)
    targets = Targets.of(labels, trainer._get_deep_supervision_scales())

    def loader(cases: list[str], window: tuple[int, ...], augmentation: Augmentation | None) -> DeviceLoader:
        sampler = PatchSampler(
            cases=cases,
            patch=patch,
            window=window,
            batch_size=trainer.batch_size,
            foreground_share=trainer.oversample_foreground_percent,
            foreground_by_chance=trainer.probabilistic_oversampling,
            annotated_key=(-1, *labels.all_labels) if labels.has_ignore_label else None,
        )
        return DeviceLoader(cache, sampler, augmentation, targets)

    return loader(training.identifiers, tuple(map(int, window)), augmentation), loader(
        validation.identifiers, patch, None
    )


class SeededLoader(Dataset):
    """nnU-Net's loader, with each batch a function of the seed and its index. Stock's workers race each other."""

    def __init__(self, stocks: Any) -> None:
        self._loader = stocks.generator if hasattr(stocks, "generator") else stocks.data_loader
        if hasattr(stocks, "_finish"):
            stocks._finish()
        self._seed: Sequence[int] = (0,)
        self._index = 0
        self._batches: Iterator[dict[str, Any]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None}

    def __getitem__(self, index: int) -> dict[str, Any]:
        seed = int(np.random.SeedSequence([*self._seed, index]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            return self._loader.generate_train_batch()

    def start(self, seed: Sequence[int], first_batch: int = 0) -> None:
        self._seed, self._index, self._batches = seed, first_batch, None

    def close(self) -> None:
        """Ends the workers."""
        self._batches = None

    def __next__(self) -> dict[str, Any]:
        if self._batches is None:
            workers = get_allowed_n_proc_DA()
            self._batches = iter(
                DataLoader(self, None, sampler=count(self._index), num_workers=workers, collate_fn=dict)
            )
        self._index += 1
        return next(self._batches)
