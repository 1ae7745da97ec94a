"""`nnunet-gmln crossval`"""

import math
import re
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from nnunet_gmln.cli.plans import Modules, PatchSize, Pretrained, Settings, parse_settings
from nnunet_gmln.errors import InputError
from nnunet_gmln.user_modules import for_children

if TYPE_CHECKING:
    from nnunet_gmln.crossval.scheduling import States

Folds = Annotated[str | None, typer.Option(help="Such as 0 or 1-4 or 0,2. Default: all.")]

_SECONDS_BETWEEN_UPDATES, _SECONDS_BETWEEN_LOG_LINES = 2, 120


class Device(StrEnum):
    CUDA = "cuda"
    CPU = "cpu"


def parse_names(text: str | None) -> list[str] | None:
    return re.findall(r"[^,\s]+", text) if text else None


def parse_folds(text: str | None) -> list[int] | None:
    if text is None:
        return None
    spans = [re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", part) for part in parse_names(text) or [""]]
    folds = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else () for span in spans]
    if not all(folds):
        raise InputError(f"--folds takes numbers and ranges, such as 0 or 1-4 or 0,2, not {text!r}.")
    return sorted(set().union(*folds))


def command(
    dataset: Annotated[str, typer.Argument(help="Dataset id or name.")],
    contenders: Annotated[
        str | None,
        typer.Option(
            help="Any of stock, control, control_muon, gmln, hmnet, gmln_paper, hmnet_paper and the "
            "templates of `plans --list`, or NAME=TRAINER or NAME=TRAINER:PLANS, with commas. "
            "Default: stock,control_muon,gmln,hmnet."
        ),
    ] = None,
    ablation: Annotated[
        str | None, typer.Option(help="gmln or hmnet: every row of that paper's ablation tables.")
    ] = None,
    folds: Folds = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="For all contenders. Default: 1000.")] = None,
    assignments: Settings = None,
    patch_size: PatchSize = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Default: that of nnU-Net's plans.")] = None,
    plans: Annotated[str | None, typer.Option(help="Existing plans to use. Default: nnUNetPlans.")] = None,
    spacing: Annotated[
        float | None, typer.Option(min=0.1, max=100, help="Plan anew, for cubic voxels of this many mm.")
    ] = None,
    configuration: Annotated[str, typer.Option(help="A 3-D configuration of the plans.")] = "3d_fullres",
    pretrained: Pretrained = None,
    modules: Modules = None,
    device: Device = Device.CUDA,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Folds at once. Default: one a GPU; on Slurm, all.")
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit a job for each fold.")] = False,
    sbatch: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An option for sbatch, such as partition=gpu; repeatable."),
    ] = None,
    redo: Annotated[
        bool, typer.Option("--redo", help="Train anew the folds whose plans, cases or labels have changed.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the commands and run nothing.")] = False,
) -> None:
    """Train stock nnU-Net, a control and both networks on the same folds and budget. A rerun does what is left."""
    from nnunet_gmln.crossval.local import Local
    from nnunet_gmln.crossval.scheduling import FAILED, Backend, run_jobs
    from nnunet_gmln.crossval.slurm import Slurm
    from nnunet_gmln.crossval.study import Study

    if sbatch and not slurm:
        raise InputError("--sbatch needs --slurm.")
    if redo and dry_run:
        raise InputError("--redo moves results, so it cannot go with --dry-run, which names them.")
    study = Study.design(
        dataset,
        contenders=parse_names(contenders),
        ablation=ablation,
        folds=parse_folds(folds),
        epochs=epochs,
        settings=parse_settings(assignments),
        patch_size=patch_size,
        batch_size=batch_size,
        plans=plans,
        spacing=spacing,
        configuration=configuration,
        device=device.value,
        pretrained=pretrained,
    )
    if dry_run:
        for name, value in for_children().items():
            typer.echo(f"export {name}={shlex.quote(value)}")
        typer.echo("\n".join(map(shlex.join, study.commands())) or "# Every fold is finished.")
        return

    def backend_for_what_is_left() -> Backend | None:
        count = sum(not job.is_finished for job in study.jobs)
        if count and slurm:
            return Slurm(device, jobs, count, dict(option.partition("=")[::2] for option in sbatch or ()))
        return Local(device, jobs, count) if count else None

    study.review(typer.echo, redo=redo)
    backend_for_what_is_left()  # refuses a missing GPU or cluster before the long preprocessing
    study.prepare(typer.echo, redo=redo)
    left, backend = [job for job in study.jobs if not job.is_finished], backend_for_what_is_left()
    typer.echo(f"{len(left)} of {len(study.jobs)} folds to train, in {study.jobs[0].results}")
    if backend:
        try:
            with _watching() as watch:
                states = run_jobs(study.jobs, backend, watch)
        except KeyboardInterrupt:
            after = "The jobs go on; scancel ends them" if slurm else "Training has stopped"
            typer.echo(f"\n{after}. The same command picks up from here.", err=True)
            raise
        if failed := [str(job) for job, state in states.items() if state == FAILED]:
            raise InputError(
                f"{len(failed)} of {len(states)} folds failed: {', '.join(failed)}. A rerun tries them again."
            )
    typer.echo(f"Next: nnunet-gmln compare {dataset}")


@contextmanager
def _watching() -> Iterator[Callable[["States"], None]]:
    """Prints each change, and keeps the progress below; in a log file it writes that every two minutes."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from nnunet_gmln.crossval.progress import Tracker
    from nnunet_gmln.crossval.scheduling import FAILED, FINISHED, WAITING
    from nnunet_gmln.processes import last_line

    console, tracker = Console(markup=False, emoji=False, highlight=False, soft_wrap=True), Tracker()
    interval = _SECONDS_BETWEEN_UPDATES if console.is_terminal else _SECONDS_BETWEEN_LOG_LINES
    before: States = {}
    shown = -math.inf

    def watch(states: "States") -> None:
        nonlocal before, shown
        for job, state in states.items():
            if state == FAILED != before.get(job):
                console.print(f"{job}: failed: {last_line(job.log)}\n  The logs are in {job.log.parent}")
            elif state not in (WAITING, before.get(job, FINISHED)):
                console.print(f"{job}: {state}")
        if states != before or time.monotonic() - shown >= interval:
            lines = tracker.describe(states)
            if console.is_terminal:
                live.update(Text("\n".join(lines)), refresh=True)
            else:
                console.print("\n".join(lines if states == before else lines[:1]))
            shown = time.monotonic()
        before = states

    with Live(console=console, auto_refresh=False, transient=True) as live:
        yield watch
