"""Progress and tables for the commands."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import typer

from nnunet_gmln.scans.names import listed


@contextmanager
def case_progress(verb: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of (done, total) that draws a bar, or in a log file writes a line every tenth."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(verb, total=None)

        def update(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if not console.is_terminal and done % max(10, total // 10) == 0:
                typer.echo(f"{verb}: {done} of {total} cases", err=True)

        yield update


def print_by_cause(heading: str, causes: Mapping[str, Sequence[str]]) -> None:
    """`causes` are by case. Cases that share one share a line."""
    cases_of = defaultdict(list)
    for case, own in causes.items():
        for cause in own:
            cases_of[cause].append(case)
    for cause, cases in cases_of.items():
        typer.echo(f"{heading} {listed(cases)}: {cause}.")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    """Prints cells as they are, never cut or wrapped; those after `text_columns` are aligned right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)
