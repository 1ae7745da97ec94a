"""Builds what a fast run needs: the network, its loss and its data."""

from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_gmln.architectures.base import SegmentationNetwork
from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.networks import build_network, network_and_settings
from nnunet_gmln.plans_templates.recipe import Recipe
from nnunet_gmln.runtime import inference
from nnunet_gmln.trainers.data.augmentation import Augmentation
from nnunet_gmln.trainers.data.cache import CaseCache
from nnunet_gmln.trainers.data.loader import DeviceLoader
from nnunet_gmln.trainers.data.sampling import PatchSampler
from nnunet_gmln.trainers.data.targets import Targets
from nnunet_gmln.trainers.losses import PartlyLabelledLoss
from nnunet_gmln.trainers.optimisers import build_optimiser
from nnunet_gmln.trainers.safe import SafeTrainer


class TrainerParts(SafeTrainer):
    network_name: ClassVar[str | None] = None  # None trains whatever the plans name
    usable_settings = frozenset(Recipe.model_fields)

    network: Any
    enable_deep_supervision: bool
    _cache: CaseCache | None = None

    @classmethod
    def check_usable(cls, plans: dict[str, Any], configuration: str, device: torch.device) -> None:
        if configuration in plans["configurations"]:
            manager = PlansManager(plans).get_configuration(configuration)
            if len(manager.patch_size) != 3:
                raise InputError(
                    f"{cls.__name__} trains 3-D networks, and {configuration} is 2-D. Use 3d_fullres."
                )
            if manager.previous_stage_name is not None:
                raise InputError(
                    f"{configuration} is a cascade, whose extra input channels {cls.__name__} does not load or "
                    "augment. Use 3d_fullres."
                )
            network_and_settings(cls.network_name, manager)
        if device.type not in ("cuda", "cpu"):
            raise InputError(f"{cls.__name__} runs on cuda and cpu, not on {device.type}.")
        super().check_usable(plans, configuration, device)

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        network = build_network(
            cls.network_name,
            configuration_manager,
            num_input_channels,
            num_output_channels,
            deep_supervision=enable_deep_supervision,
        )
        inference.attach(network)  # for nnUNetv2_predict
        return network

    def initialize(self) -> None:
        name, settings = network_and_settings(self.network_name, self.configuration_manager)
        if name is not None and not settings.get("auxiliary_heads", False):
            self.enable_deep_supervision = False  # with one output, stock's weighting gives a NaN loss
        # Steps averages the gradients itself, so stock must not wrap the network.
        is_ddp, self.is_ddp = self.is_ddp, False  # type: ignore[has-type]
        super().initialize()
        self.is_ddp = is_ddp
        inference.detach(self.network)
        if is_ddp:
            self._set_batch_size_and_oversample()
            self.loss = self._build_loss()
            if self.device.type == "cuda" or isinstance(self.network, SegmentationNetwork):
                self.network = nn.SyncBatchNorm.convert_sync_batchnorm(self.network)
            for tensor in self.network.state_dict().values():
                dist.broadcast(tensor, 0)

    def _do_i_compile(self) -> bool:
        return False  # `runtime` compiles, and `self.network` stays the plain module

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Any]:
        return build_optimiser(self.network, self.recipe), None

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        self.network.decoder.deep_supervision = enabled and self.enable_deep_supervision

    def plot_network_architecture(self) -> None:
        """Stock's drawing needs a package that no longer works."""

    def _get_deep_supervision_scales(self) -> list[list[float]] | None:
        if self.enable_deep_supervision and isinstance(self.network, SegmentationNetwork):
            return [[1 / stride] * 3 for stride in self.network.decoder.output_strides]
        return super()._get_deep_supervision_scales()

    def _build_loss(self) -> nn.Module:
        scales = self._get_deep_supervision_scales()
        deep_supervision, self.enable_deep_supervision = self.enable_deep_supervision, False
        loss = super()._build_loss()
        self.enable_deep_supervision = deep_supervision
        if isinstance(loss, DC_and_CE_loss) and loss.ignore_label is not None:
            loss = PartlyLabelledLoss(loss)
        if scales is None:
            return loss
        weights = 0.5 ** np.arange(len(scales))
        if not isinstance(self.network, SegmentationNetwork) and len(scales) > 1:
            weights[-1] = 0  # as stock does
        return DeepSupervisionWrapper(loss, (weights / weights.sum()).tolist())

    def _reason_for_stock_loader(self) -> str | None:
        for method in ("get_training_transforms", "get_validation_transforms"):
            if getattr(type(self), method) is not getattr(nnUNetTrainer, method):
                return f"{type(self).__name__} overrides {method}"
        if self.recipe.loader == "stock" and self.recipe.augmentation != "nnunet":
            raise InputError(f"loader=stock cannot give augmentation={self.recipe.augmentation}.")
        return "the recipe asks for it" if self.recipe.loader == "stock" else None

    def get_dataloaders(self) -> tuple[Any, Any]:
        if reason := self._reason_for_stock_loader():
            self.print_to_log_file(f"Using nnU-Net's CPU loader, which is slower, because {reason}.")
            return super().get_dataloaders()
        configuration = self.configuration_manager
        patch = tuple(configuration.patch_size)
        rotation, in_plane, initial_patch, mirror_axes = (
            self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        augmentation = Augmentation(
            mirror_axes=tuple(mirror_axes or ()),
            rotation=rotation,
            in_plane=in_plane,
            masked_channels=tuple(np.flatnonzero(configuration.use_mask_for_norm).tolist()),
        )
        if self.recipe.augmentation == "mirror_rotate":
            augmentation = augmentation.with_mirroring_and_small_rotations_only()
        training, validation = self.get_tr_and_val_datasets()
        # Half precision is enough for normalised intensities, but not for raw ones.
        is_raw = "NoNormalization" in configuration.normalization_schemes
        cache = self._cache = CaseCache(training, self.device, torch.float32 if is_raw else torch.float16)
        targets = Targets.of(self.label_manager, self._get_deep_supervision_scales())

        def loader(
            cases: list[str], window: tuple[int, ...], augmentation: Augmentation | None
        ) -> DeviceLoader:
            sampler = PatchSampler(
                cases=cases,
                patch=patch,
                window=window,
                batch_size=self.batch_size,
                foreground_share=self.oversample_foreground_percent,
                foreground_by_chance=self.probabilistic_oversampling,
                annotated_key=(-1, *self.label_manager.all_labels)
                if self.label_manager.has_ignore_label
                else None,
            )
            return DeviceLoader(cache, sampler, augmentation, targets)

        return (
            loader(training.identifiers, tuple(map(int, initial_patch)), augmentation),
            loader(validation.identifiers, patch, None),
        )
