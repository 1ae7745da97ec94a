"""`nnunet-gmln compare`"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnunet_gmln.cli.brats_options import EditionOption, RelabelOption, WorkersOption
from nnunet_gmln.cli.crossval import Folds, parse_folds, parse_names
from nnunet_gmln.cli.evaluate import (
    DatasetJsonOption,
    OnlyPredictedOption,
    ProtocolOption,
    TrustVoxelOrderOption,
)
from nnunet_gmln.cli.terminal import case_progress, print_table
from nnunet_gmln.errors import InputError

if TYPE_CHECKING:
    from nnunet_gmln.comparison.findings import Findings

_OF_A_DATASET = ("runs", "folds", "ensemble", "ensembles", "postprocess")
_OF_FOLDERS = (
    "edition",
    "prediction_edition",
    "dataset_json",
    "relabel",
    "only_predicted",
    "trust_voxel_order",
)


def _repeatable(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{text} Repeatable.")


def command(
    context: typer.Context,
    dataset: Annotated[
        str,
        typer.Argument(
            metavar="DATASET|REFERENCE",
            help="A dataset's id or name, or before folders their references, as `evaluate` takes them.",
        ),
    ],
    folders: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=FOLDER]...",
            help="Masks of a test set, the baseline first. Folders of one name are runs of one method.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Default: `comparison` in the dataset's results, or here for folders."
        ),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="The method to compare with. Default: stock, or the first folder.")
    ] = None,
    protocol: ProtocolOption = None,
    metric: Annotated[
        str | None, typer.Option(help="Such as dice or hd95. Default: the protocol's kind of Dice.")
    ] = None,
    region: Annotated[
        str | None, typer.Option(help="The region that decides the verdicts. Default: the mean of all.")
    ] = None,
    margin: Annotated[float, typer.Option(min=0, help="For 'not worse', in Dice points or mm.")] = 1.0,
    rename: Annotated[list[str] | None, _repeatable("OLD=NEW", "A row's name in the report.")] = None,
    example: Annotated[
        list[str] | None, _repeatable("CASE", "A case to show, in place of the best, median and worst.")
    ] = None,
    scans: Annotated[bool, typer.Option(help="Show the scans under the report's example masks.")] = True,
    workers: WorkersOption = None,
    runs: Annotated[
        str | None, typer.Option(help="Names, results folders or patterns, with commas. Default: all.")
    ] = None,
    folds: Folds = None,
    ensemble: Annotated[
        list[str] | None, _repeatable("A+B", "Default: gmln+hmnet and stock+gmln+hmnet.")
    ] = None,
    ensembles: Annotated[bool, typer.Option(help="Add rows for ensembles.")] = True,
    postprocess: Annotated[bool, typer.Option(help="Add rows for BraTS post-processing.")] = True,
    edition: EditionOption = None,
    prediction_edition: Annotated[
        list[str] | None,
        _repeatable("[NAME=]EDITION", "The edition whose label values the masks use, if another."),
    ] = None,
    dataset_json: DatasetJsonOption = None,
    relabel: RelabelOption = None,
    only_predicted: OnlyPredictedOption = False,
    trust_voxel_order: TrustVoxelOrderOption = False,
) -> None:
    """Compare a dataset's cross-validations, or folders of masks, in tables and an HTML report."""
    from nnunet_gmln.brats.labels import parse_relabel
    from nnunet_gmln.comparison.compare import Choices, Comparison
    from nnunet_gmln.comparison.held_out import FolderComparison
    from nnunet_gmln.evaluation.rules import Options

    _refuse_given(context, *((_OF_A_DATASET, "a dataset") if folders else (_OF_FOLDERS, "folders of masks")))
    if not math.isfinite(margin):
        raise InputError(f"--margin takes a number, not {margin}.")
    if ensemble and not ensembles:
        raise InputError("--ensemble contradicts --no-ensembles.")
    if output and output.exists() and not output.is_dir():
        raise InputError(f"--output takes a folder, and {output} is a file.")
    choices = Choices(
        baseline=baseline,
        protocol=protocol,
        metric=metric,
        region=region,
        margin=margin,
        renames=dict(_assignment(text, "--rename takes OLD=NEW") for text in rename or ()),
        examples=example or (),
        scans=scans,
        workers=workers,
        runs=parse_names(runs),
        folds=parse_folds(folds),
        ensembles=(ensemble or None) if ensembles else (),
        postprocess=postprocess,
    )
    comparison: Comparison | FolderComparison
    if folders:
        editions = {
            name: value for name, _, value in (text.rpartition("=") for text in prediction_edition or ())
        }
        options = Options(
            edition, None, editions.pop("", None), dataset_json, parse_relabel(relabel), trust_voxel_order
        )
        named = list(map(_named_folder, folders))
        comparison = FolderComparison(
            Path(dataset),
            named,
            choices,
            output,
            options=options,
            editions=editions,
            only_predicted=only_predicted,
        )
    elif dataset.isdecimal() or dataset.startswith("Dataset"):
        comparison = Comparison(dataset, choices, output)
    else:
        raise InputError(
            f"{dataset} is no dataset's id or name. For references, add the masks: NAME=FOLDER ..."
        )
    with case_progress("Scoring") as progress:
        findings = comparison.findings(progress)
    _show(findings, comparison.output)


def _show(findings: "Findings", output: Path) -> None:
    from nnunet_gmln.comparison.report.documents import blocks
    from nnunet_gmln.comparison.report.files import write_report
    from nnunet_gmln.evaluation.folders import describe_problems

    for block in blocks(findings):
        if isinstance(block, str):
            typer.echo(f"{block}\n")
        else:
            typer.echo(block.title)
            print_table(block.flat_header, block.rows)
    *others, report = write_report(findings, output)
    typer.echo(f"Wrote {report}, and beside it {', '.join(path.name for path in others)}.")
    if findings.problems:
        raise InputError(describe_problems(findings.problems, len(findings.patients)))


def _refuse_given(context: typer.Context, options: Sequence[str], owner: str) -> None:
    for parameter in context.command.params:
        if parameter.name in options and context.params[parameter.name] not in (parameter.default, (), []):
            raise InputError(
                f"{[*parameter.secondary_opts, *parameter.opts][0]} is only for comparing {owner}."
            )


def _assignment(text: str, usage: str) -> tuple[str, str]:
    name, _, value = map(str.strip, text.partition("="))
    if not (name and value):
        raise InputError(f"{usage}, not {text!r}.")
    return name, value


def _named_folder(text: str) -> tuple[str, Path]:
    """A folder that is given alone keeps its own name."""
    if "=" not in text or Path(text).exists():
        return Path(text).resolve().name, Path(text)
    name, folder = _assignment(text, "Give masks as NAME=FOLDER")
    return name, Path(folder).expanduser()
