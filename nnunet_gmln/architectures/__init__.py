"""The networks, following the conventions of dynamic-network-architectures."""

from nnunet_gmln.architectures.gmln.network import GMLN
from nnunet_gmln.architectures.hmnet.network import HMNet

__all__ = ["GMLN", "HMNet"]
