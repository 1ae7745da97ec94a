"""Assembles the subcommands and turns bad input into a message."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from nnunet_gmln.errors import InputError

_MODULES = (
    "doctor",
    "cases",
    "import_",
    "plans",
    "predict",
    "export",
    "info",
    "evaluate",
    "crossval",
    "compare",
    "benchmark",
    "check_gpu",
    "demo",
)

app = typer.Typer(
    help="GMLN-BTS and HMNet for nnU-Net v2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"nnunet-gmln {version('nnunet-gmln')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


for _module in _MODULES:
    _name = _module.rstrip("_").replace("_", "-")
    app.command(_name)(import_module(f"nnunet_gmln.cli.{_module}").command)


def main() -> None:
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
