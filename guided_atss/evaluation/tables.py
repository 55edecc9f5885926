"""Scores as plain-text tables."""

from collections.abc import Mapping

from ..utils.text import table

TITLES = {"bbox": "Boxes", "segm": "Masks", "box_proposals": "Proposals", "guidance": "Guided anchors"}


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
