"""`nnunet-gmln predict`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated

import typer

from nnunet_gmln.cli.brats_options import TrustScansOption
from nnunet_gmln.cli.plans import Modules
from nnunet_gmln.cli.terminal import case_progress, print_by_cause
from nnunet_gmln.durations import duration
from nnunet_gmln.errors import InputError
from nnunet_gmln.scans.names import listed

if TYPE_CHECKING:
    from nnunet_gmln.prediction.outputs import OutputFolder
    from nnunet_gmln.scans.cases import Case

_SLOW_SECONDS = 60
_SECONDS_TO_ESTIMATE = 3

ModelPath = Annotated[
    Path, typer.Argument(help="A results folder of any trainer, a checkpoint, or a bundle.")
]
Folds = Annotated[
    list[str] | None, typer.Option("--fold", "-f", help="Repeatable. Default: all finished folds.")
]


def command(
    model: ModelPath,
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT OUTPUT",
            help="INPUT is a case folder, a tree or a table of cases, or files as MODALITY=FILE. OUTPUT is a folder.",
        ),
    ],
    preset: Annotated[
        str, typer.Option(help="exact: stock nnU-Net's tiles and mirrors. fast: less work.")
    ] = "exact",
    folds: Folds = None,
    mirroring: Annotated[
        bool | None, typer.Option(help="Default: as the preset has it.", show_default=False)
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")
    ] = None,
    postprocess: Annotated[
        bool, typer.Option("--postprocess", help="Apply the thresholds from `compare`.")
    ] = False,
    overlays: Annotated[bool, typer.Option("--overlays", help="Also write a picture of each mask.")] = False,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Also write nnU-Net's .npz files.")
    ] = False,
    labels: Annotated[
        str | None,
        typer.Option(help="An edition whose labels to write, or nnunet. Default: the training data's."),
    ] = None,
    submission: Annotated[
        Path | None, typer.Option(help="Also write the masks as this zip file, for the BraTS server.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="The scans are the scanner's: register them and remove the skull.")
    ] = False,
    trust_scans: TrustScansOption = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing masks.")] = False,
    modules: Modules = None,
) -> None:
    """Segment scans. Writes OUTPUT/<case>.nii.gz and a table of volumes."""
    if len(paths) < 2 or paths[-1].endswith((".nii", ".nii.gz")):
        raise InputError("Give MODEL, INPUT and OUTPUT, where OUTPUT is a folder.")
    source, folder = _source(paths[:-1]), Path(paths[-1])

    from nnunet_gmln.prediction.batch import predict_cases
    from nnunet_gmln.prediction.outputs import VOLUMES_FILE, OutputFolder
    from nnunet_gmln.prediction.segmenter import Segmenter
    from nnunet_gmln.prediction.submission import check_submission, write_submission
    from nnunet_gmln.scans.checking import advice_on

    segmenter = Segmenter(
        model,
        preset=preset,
        folds=folds,
        device=device,
        mirroring=mirroring,
        postprocess=postprocess,
        labels=labels,
        raw=raw,
        trust_scans=trust_scans,
        report=typer.echo,
    )
    tree = source if isinstance(source, Path) and source.is_dir() else None
    found = segmenter.find(source)
    output = OutputFolder(
        folder,
        segmenter,
        probabilities=probabilities,
        overlays=overlays,
        overwrite=overwrite,
        roles_from_names=tree is not None,
    )
    cases = [case for case in found if not (tree and output.made(case))]
    if tree:
        _say_what_is_left_out(tree, cases, output)
    if submission:
        check_submission(submission, [case.name for case in cases], overwrite=overwrite)
    typer.echo(
        f"Cases: {len(cases)}. Folds: {', '.join(segmenter.model.folds)}. Preset: {preset}. Device: {segmenter.device}."
    )
    with case_progress("Predicting") as update:
        outcome = predict_cases(segmenter, cases, output, _with_expected_time(update, preset))
    print_by_cause("Repaired", outcome.repairs)
    print_by_cause("Flagged", outcome.flags)
    counts = map(len, (outcome.predicted, outcome.already_done, outcome.failures, outcome.flags))
    typer.echo("Predicted {}, already done {}, failed {}. Flagged: {}.".format(*counts))
    if outcome.predicted or outcome.already_done:
        typer.echo(f"The masks and {VOLUMES_FILE} are in {folder}")
        if probabilities:
            typer.echo(f"The probabilities for nnUNetv2_ensemble are in {output.for_nnunet}")
    if errors := list(outcome.failures.values()):
        unwritten = f", so {submission} was not written" if submission else ""
        causes = "\n".join(map(str, errors))
        raise InputError(f"These cases were not predicted{unwritten}:\n{causes}{advice_on(errors)}")
    if submission:
        write_submission(submission, [output.mask_of(case.name) for case in cases])
        typer.echo(f"The submission is {submission}")


def _say_what_is_left_out(tree: Path, cases: Sequence["Case"], output: "OutputFolder") -> None:
    from nnunet_gmln.scans.cases import why_unused

    unused = [
        f"{os.path.relpath(path, tree)} ({what})" if what else os.path.relpath(path, tree)
        for path, what in why_unused(tree, cases).items()
        if not output.holds(path)
    ]
    if unused:
        typer.echo(f"Not part of any case: {listed(unused)}")
    if not cases:
        raise InputError(f"{tree} holds no scan, only masks that were predicted earlier.")


def _source(arguments: Sequence[str]) -> Path | dict[str, Path]:
    if len(arguments) == 1 and (Path(arguments[0]).exists() or "=" not in arguments[0]):
        return Path(arguments[0])
    files = {
        modality: Path(file).expanduser()
        for modality, _, file in (a.partition("=") for a in arguments)
        if file
    }
    if len(files) < len(arguments):
        raise InputError(
            "INPUT is one folder, or one MODALITY=FILE for each channel, such as flair=scan.nii.gz."
        )
    return files


def _with_expected_time(update: Callable[[int, int], None], preset: str) -> Callable[[float, int], None]:
    first: tuple[float, float] | None = None
    estimated = False

    def report(done: float, total: int) -> None:
        nonlocal first, estimated
        first = first or (monotonic(), done)  # the first pass also warms up, so it is left out
        elapsed = monotonic() - first[0]
        if not estimated and elapsed > _SECONDS_TO_ESTIMATE and done > first[1]:
            estimated, remaining = True, elapsed / (done - first[1]) * (total - done)
            if remaining > _SLOW_SECONDS:
                advice = " `--preset fast` does far less work." if preset == "exact" else ""
                typer.echo(f"Expected time: about {duration(remaining)}.{advice}")
        if done == int(done):
            update(int(done), total)

    return report
