"""Show the progress of a long command on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

_LINE_SECONDS = 60


@contextmanager
def ticking(what: str) -> Iterator[Callable[[float], None]]:
    """Show progress on standard error: a spinner on a terminal, elsewhere a line each minute.

    Yield a function to call with the seconds so far.
    """
    if sys.stderr.isatty():
        with spinner(what):
            yield lambda seconds: None
        return
    minutes = 0

    def tick(seconds: float) -> None:
        nonlocal minutes
        if seconds // _LINE_SECONDS > minutes:
            minutes += 1
            click.echo(f"{what}: {minutes} min so far", err=True)

    click.echo(what, err=True)
    yield tick


@contextmanager
def spinner(what: str, count_bytes: bool = False) -> Iterator[Callable[[int], None]]:
    """Show a spinner with the time or the bytes so far. Yield a function that adds bytes."""
    from rich import console, progress  # slow to import, and only for a terminal

    amount = progress.DownloadColumn() if count_bytes else progress.TimeElapsedColumn()
    columns = (progress.SpinnerColumn(), progress.TextColumn(what, markup=False), amount)
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda size: bar.advance(task, size)
