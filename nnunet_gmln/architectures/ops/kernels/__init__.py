"""Triton kernels. Importing this registers them under `torch.ops.nnunet_gmln`.

All of them read and write contiguous [B, D, H, W, C] and accumulate in single precision. Sums over voxels
are written per program and added afterwards, so results do not depend on the order in which programs run.
"""

from nnunet_gmln.architectures.ops.kernels import channelwise, depthwise, few_output, stem

__all__ = ["channelwise", "depthwise", "few_output", "stem"]
