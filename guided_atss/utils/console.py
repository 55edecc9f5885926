"""Messages and progress go to standard error, which leaves standard output to results."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text


class _Stderr:
    """Standard error. Once nobody reads it, as after a closed pipe or terminal, the work goes on without messages."""

    @property
    def stream(self) -> TextIO:
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)  # a progress bar puts a proxy in its place

    def write(self, text: str) -> None:
        try:
            if self.stream is not None:
                self.stream.write(text)
                self.stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())

    def flush(self) -> None:
        """``write`` has done so."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


console = Console(file=cast(TextIO, _Stderr()), markup=False, emoji=False, highlight=False)
logger = logging.getLogger("detectron2.guided_atss")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not (console.is_terminal and hasattr(record, "in_bar")):
            console.print(
                record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else "", soft_wrap=True
            )


def show_messages(main_process: bool = True) -> None:
    """Print this package's messages, and keep Detectron2's for the log file."""
    parent = logging.getLogger("detectron2")
    parent.setLevel(logging.INFO)
    parent.addHandler(logging.NullHandler())
    logger.handlers = [_ConsoleHandler()] if main_process else []


@contextmanager
def log_to(path: Path) -> Iterator[logging.Handler]:
    """Append our messages and Detectron2's to a file."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s"))
    with _handled_by(handler):
        yield handler


@contextmanager
def held_messages() -> Iterator[list[logging.LogRecord]]:
    """Collect messages for a log file that may not be written yet."""
    handler = BufferingHandler(sys.maxsize)
    with _handled_by(handler):
        yield handler.buffer


@contextmanager
def _handled_by(handler: logging.Handler) -> Iterator[None]:
    parent = logging.getLogger("detectron2")
    parent.addHandler(handler)
    try:
        yield
    finally:
        parent.removeHandler(handler)
        handler.close()


class _Detail(ProgressColumn):
    """A task's "detail" field, in whatever width is left."""

    def render(self, task: Task) -> Text:
        return Text(task.fields.get("detail", ""), style="dim")


def progress_bar(shown: bool = True, timed: bool = True) -> Progress:
    """A bar that vanishes when done, and shows only on a terminal. Unless ``timed``, its tasks say what is "left"."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=15),
        MofNCompleteColumn(),
        TimeRemainingColumn() if timed else TextColumn("{task.fields[left]}"),
        _Detail(Column(ratio=1, no_wrap=True)),
        expand=True,
        console=console,
        transient=True,
        disable=not (shown and console.is_terminal),
    )
