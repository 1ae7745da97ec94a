"""`nnunet-gmln doctor`."""

import typer


def command() -> None:
    """Show versions, the device, nnU-Net's folders and whether each trainer resolves."""
    from nnunet_gmln.diagnostics.doctor import examine

    healthy = True
    for finding in examine():
        typer.echo(f"{'FIX' if finding.fix else 'ok':5}{finding.subject:31}{finding.state}")
        if finding.fix:
            healthy = False
            typer.echo(f"{'':36}{finding.fix}")
    if not healthy:
        raise typer.Exit(1)
