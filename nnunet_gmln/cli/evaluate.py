"""`nnunet-gmln evaluate`"""

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING, Annotated

import typer

from nnunet_gmln.cli.brats_options import EditionOption, RelabelOption, WorkersOption
from nnunet_gmln.cli.terminal import case_progress, print_table
from nnunet_gmln.errors import InputError
from nnunet_gmln.evaluation.protocols import PROTOCOLS
from nnunet_gmln.scans.names import is_volume, listed

if TYPE_CHECKING:
    from nnunet_gmln.evaluation.folders import Evaluation

ProtocolOption = Annotated[
    str | None, typer.Option(help=f"One of {', '.join(PROTOCOLS)}. By default the edition's.")
]
DatasetJsonOption = Annotated[
    Path | None, typer.Option(help="An nnU-Net dataset.json that declares the labels of both sides.")
]
OnlyPredictedOption = Annotated[
    bool, typer.Option("--only-predicted", help="Score only the cases that have a prediction.")
]
TrustVoxelOrderOption = Annotated[
    bool, typer.Option("--trust-voxel-order", help="Where the headers disagree, use the reference's.")
]


def command(
    reference: Annotated[
        Path, typer.Argument(help="A label file, a folder of them, a whole download, or a table of cases.")
    ],
    prediction: Annotated[Path, typer.Argument(help="A predicted label file, or a folder of them.")],
    edition: EditionOption = None,
    protocol: ProtocolOption = None,
    csv: Annotated[Path | None, typer.Option(help="Write a row for each case and region.")] = None,
    prediction_edition: Annotated[
        str | None, typer.Option(help="The edition whose label values the predictions use, if another.")
    ] = None,
    dataset_json: DatasetJsonOption = None,
    relabel: RelabelOption = None,
    only_predicted: OnlyPredictedOption = False,
    trust_voxel_order: TrustVoxelOrderOption = False,
    workers: WorkersOption = None,
) -> None:
    """Score predictions by the rules of a BraTS challenge."""
    from nnunet_gmln.brats.labels import parse_relabel
    from nnunet_gmln.evaluation.folders import IncompleteEvaluation, evaluate

    if csv and (
        csv.is_dir() or is_volume(csv.name) or csv.resolve() in (reference.resolve(), prediction.resolve())
    ):
        raise InputError(f"--csv takes the name of the table to write, such as scores.csv, not {csv}.")
    try:
        with case_progress("Scoring") as progress:
            evaluation = evaluate(
                reference,
                prediction,
                edition=edition,
                protocol=protocol,
                prediction_edition=prediction_edition,
                dataset_json=dataset_json,
                relabel=parse_relabel(relabel),
                only_predicted=only_predicted,
                trust_voxel_order=trust_voxel_order,
                workers=workers,
                progress=progress,
            )
    except IncompleteEvaluation as error:
        if error.evaluation.scores:
            _show(error.evaluation, csv)
        raise
    _show(evaluation, csv)


def _show(evaluation: "Evaluation", csv: Path | None) -> None:
    _print_scope(evaluation)
    _print_summary(evaluation)
    if csv:
        evaluation.write_csv(csv)
        typer.echo(f"Wrote {csv}")


def _print_scope(evaluation: "Evaluation") -> None:
    edition = f"; edition: {evaluation.edition.name}" if evaluation.edition else ""
    typer.echo(f"Protocol: {evaluation.protocol}{edition}; cases: {len(evaluation.scores)}")
    typer.echo(f"Labels of the references: {evaluation.rules.reference}")
    notes = Counter(map(evaluation.noted.get, evaluation.scores))
    for noted, count in notes.items():
        share = f"{count}" if len(notes) > 1 else "the"
        typer.echo(f"Labels of {share} predictions: {evaluation.rules.prediction.as_noted(noted)}")
    for lacking, cases in (
        ("prediction", evaluation.pairing.unpredicted),
        ("reference", evaluation.pairing.unreferenced),
    ):
        if cases:
            typer.echo(f"Not scored, for lack of a {lacking}: {len(cases)} ({listed(cases, 3)})")


def _print_summary(evaluation: "Evaluation") -> None:
    from nnunet_gmln.evaluation.metrics import METRICS

    regions = list(evaluation.protocol.regions)

    def columns(metric: str) -> list[list[float]]:
        return [[case[region][metric] for case in evaluation.scores.values()] for region in regions]

    available = evaluation.rows[0]
    rows = [
        (
            metric,
            name,
            *(_average(average, values, 4 if METRICS[metric].is_share else 2) for values in columns(metric)),
        )
        for metric in METRICS
        if metric in available
        for name, average in (("mean", fmean), ("median", median))
    ]
    rows += [
        (f"lesions, {count}", "sum", *(str(sum(values)) for values in columns(count)))
        for count in ("tp", "fp", "fn")
        if count in available
    ]
    rows += [
        (f"empty {side}s", "count", *(str(values.count(0)) for values in columns(f"{side}_ml")))
        for side in ("reference", "prediction")
    ]
    print_table(("", "", *regions), rows, text_columns=2)


def _average(average: Callable[[list[float]], float], values: list[float], digits: int) -> str:
    defined = [value for value in values if not math.isnan(value)]
    return f"{average(defined):.{digits}f}" if defined else "-"
