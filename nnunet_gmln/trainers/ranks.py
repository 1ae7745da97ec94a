"""Training on several ranks without DistributedDataParallel, whose hooks do not suit every backend and path."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nnunet_gmln.architectures.base import SegmentationNetwork


def shared(network: nn.Module, *, has_own_step: bool) -> nn.Module:
    """The same weights and batch statistics on every rank."""
    if next(network.parameters()).is_cuda or isinstance(network, SegmentationNetwork):
        network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
    for tensor in network.state_dict().values():
        dist.broadcast(tensor, 0)
    vars(network)["module"] = network  # where code for stock's trainer looks for it
    if has_own_step:  # which expects `backward` to average, as under stock's trainer
        for parameter in filter(lambda parameter: parameter.requires_grad, network.parameters()):
            parameter.register_post_accumulate_grad_hook(lambda tensor: average([tensor.grad]))
    return network


def average(tensors: Iterable[Tensor]) -> None:
    """In place, as one message."""
    tensors = list(tensors)
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    dist.all_reduce(flat)
    parts = flat.div_(dist.get_world_size()).split([tensor.numel() for tensor in tensors])
    torch._foreach_copy_(
        tensors, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
    )
