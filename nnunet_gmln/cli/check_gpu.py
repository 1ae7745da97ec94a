"""`nnunet-gmln check-gpu`."""

from typing import Annotated

import typer

from nnunet_gmln import acceleration


def command(
    patch_size: Annotated[tuple[int, int, int], typer.Option(help="The size to check and time.")] = (
        128,
        128,
        128,
    ),
    combinations: Annotated[
        list[str] | None, typer.Option("--only", help="One combination, such as compile,graphs; repeatable.")
    ] = None,
) -> None:
    """Check and time compiling, CUDA graphs and the Triton kernels on this GPU. Compiling takes minutes."""
    from nnunet_gmln.experiments.gpu_check import COMBINATIONS, check
    from nnunet_gmln.hardware import choose_device

    verdicts = []
    for verdict in check(choose_device("cuda"), patch_size, combinations or COMBINATIONS):
        verdicts.append(verdict)
        timing = f"step {verdict.step_seconds * 1e3:6.1f} ms, tile {verdict.tile_seconds * 1e3:5.1f} ms"
        typer.echo(
            f"{verdict.network:6}{verdict.accelerations or 'plain':23}{timing}  {verdict.problem or 'ok'}"
        )
    for network in dict.fromkeys(verdict.network for verdict in verdicts):
        if passed := [verdict for verdict in verdicts if verdict.network == network and not verdict.problem]:
            fastest = min(passed, key=lambda verdict: verdict.step_seconds)
            typer.echo(
                f"Fastest correct training for {network}: export {acceleration.VARIABLE}={fastest.accelerations}"
            )
    if any(verdict.problem for verdict in verdicts):
        raise typer.Exit(1)
