"""Results go to standard output, and progress to standard error. Users' text is never read as markup."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

_LOG_WIDTH = 120  # off a terminal


def say(*things: RenderableType) -> None:
    console = _console()
    for thing in things:
        console.print(thing, soft_wrap=isinstance(thing, str))


def complain(message: str) -> None:
    _console(stderr=True).print(message, style="red", soft_wrap=True)


@contextmanager
def progress() -> Iterator[None]:
    """Shows the package's log: a spinner on a terminal, and plain timed lines anywhere else."""
    console = _console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    spinner = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    handler = _ProgressHandler(spinner)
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


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console
