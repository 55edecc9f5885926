"""Scores as plain-text tables, and CSV files for spreadsheets."""

import codecs
import csv
from collections.abc import Iterable, Mapping, Sequence
from typing import BinaryIO

from ..utils.text import Cell, printable, table

TITLES = dict(bbox="Boxes", voc="By VOC's rules", segm="Masks", box_proposals="Proposals", guidance="Guided anchors")


def write_csv(file: BinaryIO, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file))
    writer.writerow(map(_spreadsheet_cell, header))
    writer.writerows(map(_spreadsheet_cell, row) for row in rows)


def _spreadsheet_cell(cell: Cell) -> Cell:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(cell, str):
        return cell
    return ("'" if cell.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(cell)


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
