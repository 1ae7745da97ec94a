"""`nnunet-gmln cases`"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from nnunet_gmln.cli.brats_options import ChannelsOption, parse_channels
from nnunet_gmln.errors import InputError
from nnunet_gmln.files import write_text
from nnunet_gmln.scans.cases import Case, channel_keys, list_cases, why_unused
from nnunet_gmln.scans.names import MODALITIES, listed
from nnunet_gmln.scans.table import table_text


def command(
    source: Annotated[Path, typer.Argument(help="A folder tree of scans, or a table to check.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A new .csv file to write. By default it is printed."),
    ] = None,
    channels: ChannelsOption = None,
) -> None:
    """Show which file is taken for what, as a table that import, predict and evaluate accept."""
    if output and (output.exists() or output.suffix.lower() != ".csv"):
        raise InputError(f"--output takes the name of a .csv file that does not exist yet, unlike {output}.")
    wanted = parse_channels(channels) or MODALITIES
    cases = list_cases(source, wanted)
    if output:
        write_text(output, "\N{BYTE ORDER MARK}" + table_text(cases, wanted))  # Excel needs it for accents.
    else:
        typer.echo(table_text(cases, wanted), nl=False)
    for note in _notes(cases, channel_keys(wanted)):
        typer.echo(note, err=True)
    for path, what in why_unused(source, cases).items():
        typer.echo(f"Left out: {path}" + (f" ({what})" if what else ""), err=True)
    if not cases:
        raise InputError(f"No case was recognised in {source}. Add a row for each to the table.")


def _notes(cases: Sequence[Case], channels: Sequence[str]) -> Iterator[str]:
    labelled = sum(bool(case.labels) for case in cases)
    yield f"Cases: {len(cases)}; patients: {len({case.patient for case in cases})}; with a label: {labelled}"
    for channel in channels:
        if lacking := [case.name for case in cases if channel not in case.channels]:
            yield f"No {channel} in {listed(lacking)}"
    for case in cases:
        yield from (f"{case.name}: {problem}" for problem in case.problems)
        for role, candidates in (*case.channels.items(), ("the label", case.labels)):
            if len(candidates) > 1:
                yield f"{case.name}: {len(candidates)} candidates for {role}; keep one in its cell"
        for channel, sources in case.channels.items():
            yield from (
                f"{case.name}: {channel} is {each.series}: {each.path}" for each in sources if each.series
            )
