"""Makes `nnUNetv2_train -pretrained_weights` load a model as our trainers do. Other trainers keep stock's way."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

from nnunetv2.run.load_pretrained_weights import load_pretrained_weights
from torch import nn

from nnunet_gmln.plans_templates.stock_patches import replace_in_nnunet

_loaders: WeakKeyDictionary[nn.Module, WeakMethod] = WeakKeyDictionary()


def take_over(network: nn.Module, start_from: Callable[[Path], None]) -> None:
    """nnU-Net hands the option's value to a function, not to the trainer, so that function is replaced."""
    _loaders[network] = WeakMethod(start_from)
    replace_in_nnunet(load_pretrained_weights, _load)


def _load(network: nn.Module, file: str, **options: Any) -> None:
    if network in _loaders and (start_from := _loaders[network]()):
        start_from(Path(file))
    else:
        load_pretrained_weights(network, file, **options)
