"""`nnunet-gmln info`."""

import typer

from nnunet_gmln.cli.plans import Modules
from nnunet_gmln.cli.predict import Folds, ModelPath
from nnunet_gmln.cli.terminal import print_table


def command(model: ModelPath, folds: Folds = None, modules: Modules = None) -> None:
    """Show what a model expects, what it was trained on, and its validation scores."""
    from nnunet_gmln.results.loading import load_model
    from nnunet_gmln.results.overview import folds_table, sections

    loaded = load_model(model, folds)
    for title, lines in sections(loaded).items():
        typer.echo("\n".join([title, *(f"  {name:18}{text}" for name, text in lines.items() if text), ""]))
    if any(loaded.facts(fold).dice for fold in loaded.folds):
        typer.echo("Folds, with nnU-Net's mean Dice on their validation cases")
    else:
        typer.echo("Folds; no scores on unseen cases are stored with these weights")
    print_table(*folds_table(loaded))
