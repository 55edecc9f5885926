"""Scores as plain-text tables."""

from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len

from ..utils.text import printable

TITLES = {"bbox": "Boxes", "segm": "Masks", "box_proposals": "Proposals", "guidance": "Guided anchors"}

Cell = str | int | float | None


def table(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    """The first column to the left and the others to the right. Floats get one decimal, and None a dash."""
    lines = [
        ["-" if cell is None else f"{cell:.1f}" if isinstance(cell, float) else printable(str(cell)) for cell in row]
        for row in (header, *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def align(line: list[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        return "  ".join([line[0] + gaps[0], *map(str.__add__, gaps[1:], line[1:])])

    return "\n".join(map(align, lines))


def format_results(results: Mapping[str, Mapping[str, float | None]]) -> str:
    """An evaluator's results for people: a table per task, then one of the classes."""
    tables = []
    by_class: dict[str, list[float | None]] = {}
    for task, scores in results.items():
        overall = {name: score for name, score in scores.items() if not name.startswith("AP-")}
        tables.append(table(["", *overall], [[TITLES.get(task, task), *overall.values()]]))
        for name in (name for name in scores if name not in overall):
            by_class.setdefault(name.removeprefix("AP-"), []).append(scores[name])
    if by_class:
        header = ["Class", "AP", "Mask AP"] if "segm" in results else ["Class", "AP"]
        tables.append(table(header, [[name, *scores] for name, scores in by_class.items()]))
    return "\n\n".join(tables)
