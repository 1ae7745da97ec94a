"""`nnunet-gmln check-gpu`."""

from typing import Annotated

import typer

from nnunet_gmln.cli.terminal import print_table

_PATCH = (128, 128, 128)


def command(
    patch_size: Annotated[
        tuple[int, int, int], typer.Option(min=1, help="The size to check and time.")
    ] = _PATCH,
    only: Annotated[
        list[str] | None, typer.Option("--only", help="One path, such as compile,graphs; repeatable.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")
    ] = None,
) -> None:
    """Show the trial by which training and prediction choose their fast paths. On a GPU it takes many minutes."""
    from nnunet_gmln.diagnostics.trial_table import trial_rows
    from nnunet_gmln.runtime.hardware import choose_device, device_name

    chosen = choose_device(device)
    rows = list(trial_rows(chosen, patch_size, only or (), lambda line: typer.echo(line, err=True)))
    typer.echo(f"{device_name(chosen)}; patch {' x '.join(map(str, patch_size))}")
    print_table(
        ["network", "job", "path", "result", "call (ms)", "start-up (s)"],
        (
            [
                *(row.network, row.job, str(row.path)),
                row.outcome.problem or ("agrees, chosen" if row.is_chosen else "agrees"),
                *(
                    (f"{row.outcome.seconds * 1e3:,.1f}", f"{row.outcome.start_up:.1f}")
                    if row.outcome.seconds
                    else ()
                ),
            ]
            for row in rows
        ),
        text_columns=4,
    )
    if any(row.outcome.problem for row in rows):
        raise typer.Exit(1)
