"""`nnunet-gmln benchmark`."""

from pathlib import Path
from typing import Annotated

import typer

from nnunet_gmln.cli.plans import PatchSize
from nnunet_gmln.files import write_json

_DEFAULTS = {  # a CPU would need days for the GPU's
    "cuda": {"epochs": 3, "steps": 250, "cases": 5, "folds": 5},
    "cpu": {"epochs": 2, "steps": 1, "cases": 2, "folds": 1},
}


def command(
    dataset: Annotated[str | None, typer.Argument(help="A preprocessed dataset. Default: phantoms.")] = None,
    trainers: Annotated[
        list[str] | None, typer.Option("--trainer", help="Repeatable. Default: both networks.")
    ] = None,
    patch_size: PatchSize = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. Default: the GPU if there is one.")] = None,
    epochs: Annotated[int | None, typer.Option(min=2, help="The first is cold. Default: 3; CPU 2.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Steps an epoch. Default: 250; CPU 1.")] = None,
    cases: Annotated[int | None, typer.Option(min=0, help="Cases to predict. Default: 5; CPU 2.")] = None,
    folds: Annotated[
        int | None, typer.Option(min=1, help="Folds to predict with. Default: 5; CPU 1.")
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Default: benchmark-<time>.json.")] = None,
) -> None:
    """Time stock nnU-Net and our networks side by side on this machine."""
    from datetime import datetime

    from nnunet_gmln.architectures import NETWORKS
    from nnunet_gmln.diagnostics.benchmark.side_by_side import Setup, benchmark
    from nnunet_gmln.diagnostics.benchmark.table import as_markdown
    from nnunet_gmln.runtime.hardware import choose_device

    kind = choose_device(device).type
    given = {"epochs": epochs, "steps": steps, "cases": cases, "folds": folds}
    setup = Setup(
        dataset=dataset,
        trainers=trainers or [f"nnUNetTrainer{network}" for network in NETWORKS],
        patch_size=patch_size,
        device=kind,
        mirroring=kind == "cuda",
        **(_DEFAULTS[kind] | {name: value for name, value in given.items() if value is not None}),
    )
    measured = benchmark(setup, typer.echo)
    typer.echo(f"\n{as_markdown(measured)}\n")
    json_file = json_file or Path(f"benchmark-{datetime.now():%Y%m%d-%H%M%S}.json")
    write_json(json_file, measured)
    typer.echo(f"Wrote {json_file}")
