"""The interpreter takes more than Triton's compiler does, so each kernel is also built for a real GPU."""

import os
import subprocess
import sys

import pytest

BUILD = """
import torch, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type
from nnunet_gmln.architectures import ops

built = set()

def build(kernel, *arguments, grid, warmup):
    signature, constants = {}, {}
    for parameter, value in zip(kernel.params, arguments, strict=True):
        is_constant = parameter.is_constexpr or (type(value) is int and value == 1)  # as a launch specialises
        signature[parameter.name] = "constexpr" if is_constant else mangle_type(value)
        if is_constant:
            constants[parameter.name] = value
    assert triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32)).asm["cubin"]
    built.add(kernel.__name__)

JITFunction.run = build
with ops.forced_form("triton"):
    x = torch.ones(2, 8, 8, 8, 48, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.ones(48, requires_grad=True)
    y = ops.depthwise_conv(x, torch.ones(48, 1, 3, 3, 3, requires_grad=True), stride=2)
    y, average = ops.normalisation.group_norm_and_average(y, weight, weight, 8, 1e-5, relu=True)
    (ops.batch_norm(y, torch.nn.BatchNorm3d(48)).sum() + average.sum()).backward()
print(len(built))
"""


def test_every_kernel_builds_for_an_h100(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    built = subprocess.run(
        [sys.executable, "-c", BUILD], env=environment, capture_output=True, text=True, check=False
    )
    assert built.stdout == "6\n", built.stderr[-3000:]
