"""Messages and progress go to standard error, which leaves standard output to results."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

console = Console(stderr=True, markup=False, emoji=False, highlight=False)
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
def log_to(path: Path) -> Iterator[None]:
    """Append our messages and Detectron2's to a file."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s"))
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


def progress_bar(shown: bool = True) -> Progress:
    """A bar that vanishes when done, and shows only on a terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=15),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        _Detail(Column(ratio=1, no_wrap=True)),
        expand=True,
        console=console,
        transient=True,
        disable=not (shown and console.is_terminal),
    )
