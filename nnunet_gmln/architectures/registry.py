"""The networks that plans, trainers and models can name."""

from torch import nn

from nnunet_gmln.errors import InputError

NETWORKS: dict[str, type[nn.Module]] = {}

_RESERVED = ("unet", "stock", "control", "fastunet", "finetuned")  # templates and contenders of ours


def register_network[Network: type[nn.Module]](network: Network) -> Network:
    """Gives a network a plans template, its name in lower case, and a trainer, nnUNetTrainer<Name>.

    Its constructor takes `input_channels` and `num_classes`. Its other arguments become settings.
    """
    name, known = network.__name__, {name.lower(): other for name, other in NETWORKS.items()}
    if known.get(name.lower(), network).__module__ != network.__module__ or name.lower() in _RESERVED:
        raise InputError(f"The name {name} is taken. Rename the network in {network.__module__}.")
    NETWORKS[name] = network
    return network
