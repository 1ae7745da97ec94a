"""Deep supervision for our networks, from further heads that only the training step sees."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from torch import Tensor, nn

from nnunet_gmln.architectures.base import Decoder, SegmentationNetwork
from nnunet_gmln.trainers.data.targets import shrink
from nnunet_gmln.trainers.losses import head_weights


def add_training_heads(network: nn.Module) -> bool:
    """Whether it got any. Only our step turns them on, so every other caller sees the network with one output."""
    decoder = getattr(network, "decoder", None)
    if type(network).forward is not SegmentationNetwork.forward or not isinstance(decoder, Decoder):
        return False
    decoder.add_auxiliary_heads()
    return True


@contextmanager
def all_heads(network: Any) -> Iterator[None]:
    network.decoder.deep_supervision = True
    try:
        yield
    finally:
        network.decoder.deep_supervision = False


def loss_over_heads(loss: Callable[..., Tensor], outputs: Sequence[Tensor], target: Tensor) -> Tensor:
    """Deep supervision with any loss that takes one head's logits."""
    weighted = DeepSupervisionWrapper(loss, head_weights(len(outputs), trains_last_head=True))
    return weighted(
        [logits.float() for logits in outputs], [shrink(target, logits.shape[2:]) for logits in outputs]
    )
