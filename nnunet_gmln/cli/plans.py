"""`nnunet-gmln plans`."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from nnunet_gmln import workspace
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import read_json
from nnunet_gmln.plans_templates.catalogue import templates
from nnunet_gmln.user_modules import for_children, load_modules


def _import(names: list[str] | None) -> list[str]:
    load_modules(names or ())
    return names or []  # older releases of Typer convert what a callback returns


Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A training or network setting; repeatable."),
]
Modules = Annotated[
    list[str] | None,
    typer.Option(
        "--module",
        metavar="FILE",
        callback=_import,
        is_eager=True,
        help="A Python file or module with your own trainer or network; repeatable. It is imported.",
    ),
]
Pretrained = Annotated[Path | None, typer.Option(help="A results folder, checkpoint or bundle to fine-tune.")]
PatchSize = Annotated[tuple[int, int, int] | None, typer.Option(help="Default: that of nnU-Net's plans.")]


def parse_settings(assignments: Sequence[str] | None) -> dict[str, Any]:
    settings = {}
    for assignment in assignments or ():
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as epochs=100, not {assignment!r}.")
        try:
            settings[key] = json.loads(f"[{value}]" if re.fullmatch(r"\d+(, *\d+)+", value) else value)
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
    template: Annotated[str | None, typer.Argument(help="See --list. Not needed with --pretrained.")] = None,
    assignments: Settings = None,
    patch_size: PatchSize = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Default: that of nnU-Net's plans.")] = None,
    name: Annotated[str | None, typer.Option(help="Name of the new plans. Default: TEMPLATE_Plans.")] = None,
    source: Annotated[str, typer.Option(help="The plans to derive from.")] = "nnUNetPlans",
    pretrained: Pretrained = None,
    configuration: Annotated[str, typer.Option(help="The one to fine-tune.")] = "3d_fullres",
    modules: Modules = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace derived plans of that name.")
    ] = False,
    _: Annotated[
        bool, typer.Option("--list", callback=_list_templates, is_eager=True, help="List the templates.")
    ] = False,
) -> None:
    """Derive a plans file for a network preset or an ablation, reusing the preprocessed data."""
    from nnunet_gmln.crossval.preparation import Preparation
    from nnunet_gmln.plans_templates.derive import derive_plans
    from nnunet_gmln.plans_templates.networks import network_in
    from nnunet_gmln.plans_templates.plans_file import read_plans, write_plans
    from nnunet_gmln.results.loading import load_model
    from nnunet_gmln.results.pretrained import plans_around, trainer_for

    if template is None and pretrained is None:
        raise InputError("Name a template, or a model with --pretrained. `plans --list` shows the templates.")
    folder = workspace.dataset_folder("nnUNet_preprocessed", dataset)
    plans = read_plans(folder, source)
    trainer = None
    if pretrained is not None:
        model, described = load_model(pretrained), read_json(folder / "dataset.json", dict)
        plans, trainer = plans_around(model, pretrained, plans, described, configuration), trainer_for(model)
    derived = derive_plans(
        plans,
        template or "unet",
        name=name or ("finetuned_Plans" if pretrained else None),
        settings=parse_settings(assignments),
        patch_size=patch_size,
        batch_size=batch_size,
    )
    typer.echo(f"Wrote {write_plans(folder, derived, overwrite=overwrite)}")
    name, planned = derived["plans_name"], next(iter(derived["configurations"].values()))
    if pretrained is not None and not (folder / planned["data_identifier"]).is_dir():
        preprocessing = Preparation(folder.name, name, configuration).preprocessing()
        typer.echo(f"The model needs the data prepared in its own way: {shlex.join(preprocessing)}")
    variables = "".join(f"{key}={shlex.quote(value)} " for key, value in for_children().items())
    trainer = trainer or f"nnUNetTrainer{network_in(planned) or 'FastUNet'}"
    typer.echo(f"Next: {variables}nnUNetv2_train {dataset} {configuration} 0 -tr {trainer} -p {name}")
