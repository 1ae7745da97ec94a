"""Fast forms of common layers, on channels-last tensors. Nothing here knows a network.

Activations set the precision; weights are merged in their own and cast where they are used.
"""

from nnunet_gmln.architectures.ops.attention import attention
from nnunet_gmln.architectures.ops.casting import call_with_joint_cast
from nnunet_gmln.architectures.ops.channelwise import add_, global_average, interleave
from nnunet_gmln.architectures.ops.convolution import conv, narrow_conv
from nnunet_gmln.architectures.ops.depthwise import depthwise_conv
from nnunet_gmln.architectures.ops.forms import Form, forced_form
from nnunet_gmln.architectures.ops.lanes import Lanes, mix_lanes
from nnunet_gmln.architectures.ops.layout import channels_first, channels_last, unpack
from nnunet_gmln.architectures.ops.memory import recomputed
from nnunet_gmln.architectures.ops.mixing import chain, pointwise
from nnunet_gmln.architectures.ops.normalisation import (
    batch_norm,
    batch_renorm,
    fold_batch_norm,
    group_norm_,
    layer_norm,
    norm_between_gates_,
    norm_by_moments_,
)
from nnunet_gmln.architectures.ops.repetition import Repeated, keeps_repeats_out, layers_after_upsampling
from nnunet_gmln.architectures.ops.resampling import (
    add_upsampled_,
    double_then_conv,
    transposed_conv,
    upsample,
    upsample_nearest,
    upsample_then_conv,
)
from nnunet_gmln.architectures.ops.summing import rectified_sum_
from nnunet_gmln.architectures.ops.weight_cache import once_per_weights

__all__ = [
    "Form",
    "Lanes",
    "Repeated",
    "add_",
    "add_upsampled_",
    "attention",
    "batch_norm",
    "batch_renorm",
    "call_with_joint_cast",
    "chain",
    "channels_first",
    "channels_last",
    "conv",
    "depthwise_conv",
    "double_then_conv",
    "fold_batch_norm",
    "forced_form",
    "global_average",
    "group_norm_",
    "interleave",
    "keeps_repeats_out",
    "layer_norm",
    "layers_after_upsampling",
    "mix_lanes",
    "narrow_conv",
    "norm_between_gates_",
    "norm_by_moments_",
    "once_per_weights",
    "pointwise",
    "recomputed",
    "rectified_sum_",
    "transposed_conv",
    "unpack",
    "upsample",
    "upsample_nearest",
    "upsample_then_conv",
]
