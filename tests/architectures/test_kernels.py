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
from nnunet_gmln.architectures.gmln.graph_interaction import ModalityStem

built = set()

def build(kernel, *arguments, grid, warmup, **options):
    signature, constants, aligned = {}, {}, {}
    for parameter, value in zip(kernel.params, arguments, strict=True):
        specialises = not parameter.do_not_specialize and type(value) is int  # as a launch does
        is_constant = parameter.is_constexpr or (specialises and value == 1)
        signature[parameter.name] = "constexpr" if is_constant else mangle_type(value)
        if is_constant:
            constants[parameter.name] = value
        elif torch.is_tensor(value) or (specialises and value % 16 == 0):
            aligned[parameter.num,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, aligned)
    assert triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["cubin"]
    built.add(kernel.fn)

JITFunction.run = build
with ops.forced_form("triton"):
    x = torch.ones(2, 8, 8, 8, 4, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.ones(48, requires_grad=True)
    y = ops.narrow_conv(x, torch.ones(48, 4, 3, 3, 3, requires_grad=True))
    y = ops.depthwise_conv(y, torch.ones(48, 1, 3, 3, 3, requires_grad=True), weight, stride=2)
    y = ops.batch_norm(ops.group_norm_(y, weight, weight, 8, 1e-5, relu=True), torch.nn.BatchNorm3d(48))
    (y.sum() + ModalityStem(4, modality_encoders=True, graph_interaction=True)(x).sum()).backward()
print(len(built))
"""


def test_every_kernel_builds_for_an_h100(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    built = subprocess.run(
        [sys.executable, "-c", BUILD], env=environment, capture_output=True, text=True, check=False
    )
    assert built.stdout == "15\n", built.stderr[-3000:]
