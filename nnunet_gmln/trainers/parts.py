"""Builds the network, the loss, the optimiser and the loaders that a recipe asks for."""

from typing import Any

import torch
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates import networks
from nnunet_gmln.plans_templates.recipe import Recipe
from nnunet_gmln.runtime import inference
from nnunet_gmln.runtime.paths import requested_words
from nnunet_gmln.runtime.setup import prepare_process
from nnunet_gmln.trainers import ranks
from nnunet_gmln.trainers.data.augmentation import DeviceTransform
from nnunet_gmln.trainers.data.cache import CaseCache
from nnunet_gmln.trainers.data.pipeline import SeededLoader, device_loaders
from nnunet_gmln.trainers.initial_weights import tune_initial_weights
from nnunet_gmln.trainers.losses import build_loss
from nnunet_gmln.trainers.optimisers import Schedule, build_optimiser
from nnunet_gmln.trainers.safe import SafeTrainer
from nnunet_gmln.trainers.training_heads import add_training_heads


class PartsTrainer(SafeTrainer):
    usable_settings = frozenset(Recipe.model_fields)

    network: Any
    device: torch.device
    enable_deep_supervision: bool
    _cache: CaseCache | None = None
    _with_training_heads: nn.Module | None = None  # a subclass may replace the network later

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
            if cls.network_without_trainer():
                networks.network_and_settings(cls.network_name, manager)
        if device.type not in ("cuda", "cpu"):
            raise InputError(f"{cls.__name__} runs on cuda and cpu, not on {device.type}.")
        requested_words()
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
        sizes = num_input_channels, num_output_channels
        network = networks.build_network(
            cls.network_name,
            configuration_manager,
            *sizes,
            deep_supervision=enable_deep_supervision,
            absent_channels=cls.recipe_for(plans_manager.plans).channel_dropout > 0,
        )
        inference.attach(network)  # for nnUNetv2_predict
        return network

    def build_parts(self) -> None:
        """As stock does, but `self.network` stays the plain module: the step compiles it and averages over ranks."""
        if self.my_init_kwargs["device"].type == "cpu":
            self.device, self.grad_scaler = torch.device("cpu"), None  # stock puts every rank on a GPU
        prepare_process(self.device)
        self._set_batch_size_and_oversample()
        plans, configuration = self.plans_manager, self.configuration_manager
        self.num_input_channels = determine_num_input_channels(plans, configuration, self.dataset_json)
        if self.recipe.channel_dropout and self.num_input_channels < 2:
            raise InputError("channel_dropout needs a dataset with two channels or more.")
        sizes = self.num_input_channels, self.label_manager.num_segmentation_heads
        network = networks.build_as_a_trainer_does(
            self.build_network_architecture,
            plans,
            configuration,
            *sizes,
            deep_supervision=self.enable_deep_supervision,
        )
        self.network = inference.detach(network)
        self._prepare_network()
        self.network.to(self.device)
        if self.is_ddp:
            self.network = ranks.shared(self.network, has_own_step="train_step" in self._overrides)
        self.optimizer, scheduler = self.configure_optimizers()
        self.lr_scheduler = scheduler or Schedule(self.optimizer, self._follow_attributes())
        self.loss = self._build_loss()
        self.dataset_class = infer_dataset_class(self.preprocessed_dataset_folder)
        self.was_initialized = True
        self.logger.update_config(
            {"hparas": self.recipe.model_dump() | {"batch_size": configuration.batch_size}}
        )

    def _prepare_network(self) -> None:
        has_own_switch = "set_deep_supervision_enabled" in self._overrides
        if self.enable_deep_supervision and not (
            has_own_switch or networks.has_deep_supervision(self.network)
        ):
            self.enable_deep_supervision = False
            if self.recipe.training_heads and add_training_heads(self.network):
                self._with_training_heads = self.network
        if self.recipe.initial_weights == "tuned":
            tune_initial_weights(self.network, self.label_manager)

    def _do_i_compile(self) -> bool:
        return False

    def optimiser_and_schedule(self) -> tuple[Any, Any]:
        optimiser = build_optimiser(self.network, self.recipe)
        return optimiser, Schedule(optimiser, self.recipe)

    def _build_loss(self) -> nn.Module:
        return build_loss(
            self.label_manager,
            self._get_deep_supervision_scales(),
            batch_dice=self.configuration_manager.batch_dice,
            over_ranks=self.is_ddp,
            trains_last_head=self._output_strides() is not None,
        )

    def _output_strides(self) -> tuple[int, ...] | None:
        return getattr(getattr(self.network, "decoder", None), "output_strides", None)

    def _get_deep_supervision_scales(self) -> list[list[float]] | None:
        if self.enable_deep_supervision and (strides := self._output_strides()):
            return [[1 / stride] * 3 for stride in strides]
        return super()._get_deep_supervision_scales()

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        networks.set_deep_supervision(self.network, enabled and self.enable_deep_supervision)

    def plot_network_architecture(self) -> None:
        """Stock's drawing needs a package that no longer works."""

    def get_device_transforms(self) -> list[DeviceTransform]:
        """Further augmentation of each training patch, after nnU-Net's and on the device."""
        return []

    def _reason_for_stock_loader(self) -> str | None:
        for method in {"get_training_transforms", "get_validation_transforms"} & set(self._overrides):
            return f"{type(self).__name__} overrides {method}"
        if self.recipe.loader == "stock" and self.recipe.augmentation != "nnunet":
            raise InputError(f"loader=stock cannot give augmentation={self.recipe.augmentation}.")
        return "the recipe asks for it" if self.recipe.loader == "stock" else None

    def settings_as_run(self) -> dict[str, Any]:
        return super().settings_as_run() | ({"loader": "stock"} if self._reason_for_stock_loader() else {})

    def get_dataloaders(self) -> tuple[Any, Any]:
        if (reason := self._reason_for_stock_loader()) is None:
            training, validation = device_loaders(self, self.recipe, self.get_device_transforms())
            self._cache = training.cache
            return training, validation
        if self.get_device_transforms():
            raise InputError(f"get_device_transforms needs our loader, which is not used because {reason}.")
        self.print_to_log_file(f"Using nnU-Net's CPU loader, which is slower, because {reason}.")
        stocks = super().get_dataloaders()
        return stocks if self.recipe.seed is None else (SeededLoader(stocks[0]), SeededLoader(stocks[1]))
