"""Writes a fold's network for other runtimes, and checks the file against PyTorch."""

import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from nnunet_gmln.errors import InputError
from nnunet_gmln.files import atomic
from nnunet_gmln.results.model import Model

_TOLERANCE = 2e-3  # of the logits' norm


def check_onnx_installed() -> None:
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("ONNX export needs the extra: pip install '.[onnx]' in the clone.")


def write_onnx(model: Model, fold: str, path: Path) -> float:
    """The graph maps one preprocessed patch, `image`, to `logits`. Returns its relative error on a random patch."""
    import onnxruntime

    network = model.network(fold)
    shape = (1, model.input_channels, *model.configuration.patch_size)
    patch = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with atomic(path) as draft, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (torch.zeros(shape),),
            draft,
            input_names=["image"],
            output_names=["logits"],
            dynamo=True,
            external_data=False,
            verbose=False,
        )
        session = onnxruntime.InferenceSession(draft, providers=["CPUExecutionProvider"])
        exported, expected = torch.from_numpy(session.run(None, {"image": patch.numpy()})[0]), network(patch)
        error = float((exported - expected).norm() / expected.norm())
        if not error <= _TOLERANCE:
            raise InputError(
                f"The ONNX graph of fold {fold} differs from PyTorch by {error:.1e}, so it was not kept."
            )
    return error
