"""`nnunet-gmln export`."""

from pathlib import Path
from typing import Annotated

import typer

from nnunet_gmln.cli.plans import Modules
from nnunet_gmln.cli.predict import Folds, ModelPath
from nnunet_gmln.errors import InputError


def command(
    model: ModelPath,
    bundle: Annotated[Path, typer.Argument(help="The file to write, such as gmln.safetensors.")],
    folds: Folds = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Also write and check one ONNX file a fold.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing files.")] = False,
    modules: Modules = None,
) -> None:
    """Write a model as one pickle-free file to share."""
    from nnunet_gmln.prediction.onnx_export import check_onnx_installed, write_onnx
    from nnunet_gmln.results.bundle import write_bundle
    from nnunet_gmln.results.loading import load_model

    if onnx:
        check_onnx_installed()
    if bundle.is_dir():
        raise InputError(f"{bundle} is a folder. Name a file, such as {bundle / 'model.safetensors'}.")
    loaded = load_model(model, folds)
    graphs = {fold: bundle.with_name(f"{bundle.stem}_fold_{fold}.onnx") for fold in loaded.folds if onnx}
    for path in (bundle, *graphs.values()):
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. Choose another name, or pass --overwrite.")
    for fold in loaded.folds:
        loaded.network(fold)  # refuses weights that do not fit the plans
    write_bundle(loaded, bundle)
    typer.echo(f"Wrote {bundle} with fold {', '.join(loaded.folds)}.")
    for fold, path in graphs.items():
        typer.echo(f"Wrote {path}; it differs from PyTorch by {write_onnx(loaded, fold, path):.1e}.")
