"""`nnunet-gmln demo`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(help="Where everything is written.")] = Path("demo"),
) -> None:
    """Import, train, predict and compare on generated phantoms, in a few minutes."""
    from nnunet_gmln.diagnostics.demo import run_demo

    run_demo(folder, typer.echo)
