"""`nnunet-gmln predict`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic
from typing import Annotated

import typer

from nnunet_gmln.cli.plans import Modules
from nnunet_gmln.cli.terminal import case_progress
from nnunet_gmln.durations import duration
from nnunet_gmln.errors import InputError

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
            help="INPUT is a case folder, a tree of them, or files as MODALITY=FILE. OUTPUT is a folder.",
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
    from nnunet_gmln.scans.cases import unused_files
    from nnunet_gmln.scans.names import listed

    segmenter = Segmenter(
        model,
        preset=preset,
        folds=folds,
        device=device,
        mirroring=mirroring,
        postprocess=postprocess,
        report=typer.echo,
    )
    cases = segmenter.find(source)
    if (
        isinstance(source, Path) and source.resolve() in folder.resolve().parents
    ):  # earlier masks are no input
        cases = [case for case in cases if not case.folder.resolve().is_relative_to(folder.resolve())]
    if isinstance(source, Path) and source.is_dir():
        unused = [
            path for path in unused_files(source, cases) if folder.resolve() not in path.resolve().parents
        ]
        if unused:
            typer.echo(f"Not part of any case: {listed([path.name for path in unused])}")
    output = OutputFolder(
        folder, segmenter, probabilities=probabilities, overlays=overlays, overwrite=overwrite
    )
    typer.echo(
        f"Cases: {len(cases)}. Folds: {', '.join(segmenter.model.folds)}. Preset: {preset}. Device: {segmenter.device}."
    )
    with case_progress("Predicting") as update:
        outcome = predict_cases(segmenter, cases, output, _with_expected_time(update, preset))
    typer.echo(
        f"Predicted {len(outcome.predicted)}, already done {len(outcome.already_done)}, failed {len(outcome.failures)}."
    )
    if outcome.predicted or outcome.already_done:
        typer.echo(f"The masks and {VOLUMES_FILE} are in {folder}")
    if outcome.failures:
        raise InputError("These cases were not predicted:\n" + "\n".join(outcome.failures.values()))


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
