"""The command line's output: results on standard output, and progress and errors on standard error.

Text from users' data is printed as text. It is never read as markup, and cannot send codes to the terminal.
"""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

_LOG_WIDTH = 120  # the width of output that goes to a file or a pipe
# Control characters except tab and newline; line separators; marks that reorder text; and lone surrogates.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns the text with each character that a terminal would act on escaped, as JSON escapes it."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def say(*things: RenderableType) -> None:
    """Prints each text or table to standard output."""
    console = _new_console()
    for thing in things:
        console.print(thing, soft_wrap=isinstance(thing, str))


def complain(message: str) -> None:
    """Prints an error to standard error."""
    _new_console(stderr=True).print(message, style="red", soft_wrap=True)


def facts(lines: Mapping[str, str]) -> Padding:
    """Returns an indented grid with a row for each heading and its text."""
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for line in lines.items():
        table.add_row(*line)
    return Padding.indent(table, 2)


def figures_table(names: Iterable[str], figures: Iterable[str], rows: Iterable[Iterable[str]] = ()) -> Table:
    """Returns a table whose left-aligned columns are headed by `names`, and right-aligned ones by `figures`."""
    columns = (Column(heading, justify="right", overflow="fold") for heading in figures)
    table = Table(*names, *columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    return table


@contextmanager
def progress() -> Iterator[None]:
    """Shows the package's log while the block runs: as a spinner on a terminal, and otherwise as timed lines."""
    console = _new_console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    spinner = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    handler = _ProgressHandler(spinner)
    # PySpark 4 logs a trace of each SQL error, even one that this package catches and explains.
    logging.getLogger("SQLQueryContextLogger").disabled = True
    logger = logging.getLogger("cate_spark")
    level, propagates = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if console.is_terminal:
        spinner.start()
    try:
        yield
    finally:
        if console.is_terminal:
            spinner.stop()
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates


class _ProgressHandler(logging.Handler):
    """A log handler that prints warnings, and shows other messages on the spinner or as timed lines."""

    def __init__(self, spinner: Progress) -> None:
        super().__init__()
        self._spinner = spinner
        self._task = spinner.add_task("Starting", total=None)
        self._started = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        console, message = self._spinner.console, record.getMessage()
        if record.levelno >= logging.WARNING:
            console.print(f"Warning: {message}", style="yellow", soft_wrap=True)
        elif console.is_terminal:
            self._spinner.update(self._task, description=message)
        else:
            console.print(f"[{time.monotonic() - self._started:4.0f} s] {message}", soft_wrap=True)


class _TextConsole(Console):
    """A rich Console whose two rendering methods first make all text `printable`, however deep in a table it sits."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        if isinstance(renderable, Text):
            renderable = renderable.copy()
            renderable.plain = printable(renderable.plain)
        return super().render(renderable, options)


def _new_console(stderr: bool = False) -> Console:
    console = _TextConsole(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console
