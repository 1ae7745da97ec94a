"""`nnunet-gmln compare`"""

import math
from pathlib import Path
from typing import Annotated

import typer

from nnunet_gmln.cli.crossval import Folds, parse_folds, parse_names
from nnunet_gmln.cli.terminal import case_progress, print_table
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.protocols import PROTOCOLS


def command(
    dataset: Annotated[str, typer.Argument(help="Dataset id or name.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: `comparison` in the dataset's results.")
    ] = None,
    runs: Annotated[
        str | None, typer.Option(help="Names, results folders or patterns, with commas. Default: all.")
    ] = None,
    baseline: Annotated[str | None, typer.Option(help="The run to compare with. Default: stock.")] = None,
    folds: Folds = None,
    protocol: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(PROTOCOLS)}. Default: the edition's.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="Such as dice or hd95. Default: the protocol's kind of Dice.")
    ] = None,
    margin: Annotated[float, typer.Option(min=0, help="For 'not worse', in Dice points or mm.")] = 1.0,
    ensemble: Annotated[
        list[str] | None,
        typer.Option(metavar="A+B", help="Repeatable. Default: gmln+hmnet and stock+gmln+hmnet."),
    ] = None,
    ensembles: Annotated[bool, typer.Option(help="Add rows for ensembles.")] = True,
    postprocess: Annotated[bool, typer.Option(help="Add rows for BraTS post-processing.")] = True,
    scans: Annotated[bool, typer.Option(help="Show the scans under the report's example masks.")] = True,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Cases at once. Default: one a core, up to 8.")
    ] = None,
) -> None:
    """Compare a dataset's cross-validations with stock nnU-Net's, in tables and an HTML report."""
    from nnunet_gmln.comparison.compare import Choices, Comparison
    from nnunet_gmln.comparison.report import documents, tables

    if not math.isfinite(margin):
        raise InputError(f"--margin takes a number, not {margin}.")
    if ensemble and not ensembles:
        raise InputError("--ensemble contradicts --no-ensembles.")
    choices = Choices(
        runs=parse_names(runs),
        baseline=baseline,
        folds=parse_folds(folds),
        protocol=protocol,
        metric=metric,
        margin=margin,
        ensembles=(ensemble or None) if ensembles else (),
        postprocess=postprocess,
        scans=scans,
        workers=workers,
    )
    comparison = Comparison(dataset, choices, output)
    with case_progress("Scoring") as progress:
        findings = comparison.findings(progress)
    typer.echo(f"{tables.scope(findings)}\n")
    for table in tables.all_tables(findings):
        typer.echo(table.title)
        print_table(table.header, table.rows)
    typer.echo("\n".join(documents.remarks(findings)))
    *others, report = comparison.write(findings)
    typer.echo(f"\nWrote {report}, and beside it {', '.join(path.name for path in others)}.")
