"""`nnunet-gmln plans`."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from nnunet_gmln import workspace
from nnunet_gmln.errors import InputError
from nnunet_gmln.plans_templates.catalogue import templates

Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A training or network setting; repeatable."),
]
PatchSize = Annotated[tuple[int, int, int] | None, typer.Option(help="Default: that of nnU-Net's plans.")]


def parse_settings(assignments: Sequence[str] | None) -> dict[str, Any]:
    settings = {}
    for assignment in assignments or ():
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as epochs=100, not {assignment!r}.")
        try:
            settings[key] = json.loads(value)
        except ValueError:
            settings[key] = value
    return settings


def _list_templates(wanted: bool) -> None:
    if wanted:
        for template in templates().values():
            typer.echo(f"{template.name:30}{template.description}")
        raise typer.Exit


def command(
    dataset: Annotated[str, typer.Argument(help="Dataset id or name.")],
    template: Annotated[str, typer.Argument(help="See --list.")],
    assignments: Settings = None,
    patch_size: PatchSize = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Default: that of nnU-Net's plans.")] = None,
    name: Annotated[str | None, typer.Option(help="Name of the new plans. Default: TEMPLATE_Plans.")] = None,
    source: Annotated[str, typer.Option(help="The plans to derive from.")] = "nnUNetPlans",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace derived plans of that name.")
    ] = False,
    _: Annotated[
        bool, typer.Option("--list", callback=_list_templates, is_eager=True, help="List the templates.")
    ] = False,
) -> None:
    """Derive a plans file for a network preset or an ablation, reusing the preprocessed data."""
    from nnunet_gmln.plans_templates.derive import derive_plans, read_plans, write_plans

    folder = workspace.dataset_folder("nnUNet_preprocessed", dataset)
    plans = derive_plans(
        read_plans(folder, source),
        template,
        name=name,
        settings=parse_settings(assignments),
        patch_size=patch_size,
        batch_size=batch_size,
    )
    typer.echo(f"Wrote {write_plans(folder, plans, overwrite=overwrite)}")
    trainer = f"nnUNetTrainer{templates()[template].network or 'FastUNet'}"
    typer.echo(f"Next: nnUNetv2_train {dataset} 3d_fullres 0 -tr {trainer} -p {plans['plans_name']}")
