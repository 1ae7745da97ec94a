"""The networks, following the conventions of dynamic-network-architectures."""

from nnunet_gmln.architectures.gmln.network import GMLN
from nnunet_gmln.architectures.hmnet.network import HMNet
from nnunet_gmln.architectures.registry import NETWORKS, register_network

__all__ = ["GMLN", "NETWORKS", "HMNet", "register_network"]
