"""Text from users and their files, made safe to show."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

Cell = str | int | float | None


def printable(text: str) -> str:
    """Spells out control characters, so that a class or file name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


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
