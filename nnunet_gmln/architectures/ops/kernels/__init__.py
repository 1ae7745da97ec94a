"""Triton kernels. Importing this registers them under `torch.ops.nnunet_gmln`, one op for each launch.

All of them read and write contiguous [B, D, H, W, C] and accumulate in single precision. Sums over voxels
are written per program and added afterwards, so results do not depend on the order in which programs run.
"""

from nnunet_gmln.architectures.ops.kernels import activation, depthwise, lanes, narrow, normalisation

__all__ = ["activation", "depthwise", "lanes", "narrow", "normalisation"]
