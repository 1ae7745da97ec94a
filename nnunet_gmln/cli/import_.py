"""`nnunet-gmln import`"""

from enum import StrEnum
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer

from nnunet_gmln.cli.brats_options import (
    ChannelsOption,
    EditionOption,
    RelabelOption,
    TrustScansOption,
    WorkersOption,
    parse_channels,
)
from nnunet_gmln.cli.terminal import case_progress, print_by_cause, print_table
from nnunet_gmln.scans.names import listed

if TYPE_CHECKING:
    from nnunet_gmln.brats.importing import Imported


class Split(StrEnum):
    PATIENT = "patient"
    NNUNET = "nnunet"


def command(
    source: Annotated[
        Path, typer.Argument(help="The unpacked download, or a table of cases. It is only read.")
    ],
    dataset_id: Annotated[int, typer.Option(help="An unused nnU-Net dataset id, 1 to 999.")],
    edition: EditionOption = None,
    channels: ChannelsOption = None,
    name: Annotated[str, typer.Option(help="The dataset's folder is Dataset<id>_<name>.")] = "BraTS",
    split: Annotated[Split, typer.Option(help="Folds by patient, or nnU-Net's own by case.")] = Split.PATIENT,
    relabel: RelabelOption = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave out unusable cases.")] = False,
    trust_voxel_order: Annotated[
        bool, typer.Option("--trust-voxel-order", help="Where a label's header disagrees, use the images'.")
    ] = False,
    trust_labels: Annotated[
        bool,
        typer.Option("--trust-labels", help="Go on if the enhancing label is not the brightest on T1ce."),
    ] = False,
    trust_scans: TrustScansOption = False,
    allow_skull: Annotated[bool, typer.Option("--allow-skull", help="Accept scans with a skull.")] = False,
    workers: WorkersOption = None,
) -> None:
    """Turn a BraTS download of any edition into a checked nnU-Net dataset with five folds."""
    from nnunet_gmln.brats.importing import import_dataset
    from nnunet_gmln.brats.labels import parse_relabel

    with case_progress("Importing") as progress:
        imported = import_dataset(
            source,
            dataset_id,
            name=name,
            edition=edition,
            channels=parse_channels(channels),
            relabel=parse_relabel(relabel),
            nnunet_split=split is Split.NNUNET,
            skip_bad=skip_bad,
            trust_voxel_order=trust_voxel_order,
            trust_labels=trust_labels,
            trust_scans=trust_scans,
            allow_skull=allow_skull,
            workers=workers,
            progress=progress,
        )
    for error in imported.skipped:
        typer.echo(f"Skipped {error}", err=True)
    _print_census(imported, split)
    typer.echo(f"Next: nnUNetv2_plan_and_preprocess -d {dataset_id} -c 3d_fullres --verify_dataset_integrity")


def _print_census(imported: "Imported", split: Split) -> None:
    from nnunet_gmln.brats.contrast import brighter_than_enhancing

    training = [case for case in imported.cases if case.labelled]
    typer.echo(f"Wrote {imported.folder} (edition {imported.edition.name})")
    typer.echo(f"Channels: {', '.join(imported.channels)}")
    typer.echo(f"Training cases: {len(training)}; patients: {len(set(imported.patients.values()))}")
    if imported.untold_patients:
        typer.echo(
            f"Could not tell the patient of {listed(imported.untold_patients, 3)}, so each counts as another. "
            "If some are one person's, import a table from `nnunet-gmln cases` with its patients corrected."
        )
    typer.echo(f"Test cases, without a label: {len(imported.cases) - len(training)}")
    if imported.skipped:
        typer.echo(f"Skipped cases: {len(imported.skipped)}")
    if imported.unused_files:
        typer.echo(f"Files not used: {len(imported.unused_files)}, such as {imported.unused_files[0]}")

    for names in imported.copies:
        together = ", and the folds keep them together" if split is Split.PATIENT else ""
        typer.echo(f"One scan under several names: {listed(names)}. They count as one patient{together}.")
    print_by_cause("Repaired", {case.name: case.repairs for case in imported.cases})
    print_by_cause("Flagged", {case.name: case.flags for case in imported.cases})
    if odd := [
        case.name for case in training if brighter_than_enhancing([case.brightness], imported.edition)
    ]:
        typer.echo(f"Worth a look, as another label outshines the enhancing one on T1ce: {listed(odd)}")

    rows = []
    for tissue, value in sorted(imported.edition.labels.items(), key=lambda label: label[1]):
        volumes = [case.label_ml[value] for case in training if value in case.label_ml]
        rows.append((str(value), tissue, str(len(volumes)), f"{median(volumes):.1f}" if volumes else "-"))
    print_table(("label", "tissue", "cases", "median mL"), rows, text_columns=2)
    for label, named, cases, _ in rows:
        if cases == "0":
            typer.echo(f"No case has label {label}, so a model cannot learn {named}. Is the edition right?")

    if imported.splits:
        sizes = ", ".join(str(len(fold["val"])) for fold in imported.splits)
        typer.echo(f"Five folds by {'patient' if split is Split.PATIENT else 'case'}, of {sizes} cases.")
    else:
        typer.echo("No folds: cross-validation needs at least five patients. Train with the fold `all`.")
