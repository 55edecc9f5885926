"""A study's results as a Markdown table and a plot."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from guided_atss.evaluation.drawing import plot_text

Results = dict[str, list[dict[str, dict]]]  # by row, the scores of each finished seed


def write_table(study: dict[str, Any], results: Results, stem: Path) -> str:
    """Write ``stem``.md and ``stem``.png, and return the table."""
    metrics = study["metrics"]
    published = {row["name"]: row["published"] for row in study["rows"] if row.get("published") is not None}
    header = ["", *(metric.partition("/")[2].replace("_", " ") for metric in metrics), "Seeds"]
    source = f"Published: {study.get('published', 'COCO')}"
    lines = [header + [source] * bool(published)]
    for name, runs in results.items():
        cells = [_spread(values_of(runs, metric)) if runs else "not run" for metric in metrics]
        lines.append([name, *cells, str(len(runs))] + [str(published.get(name, ""))] * bool(published))
    table = markdown(lines)
    Path(f"{stem}.md").write_text(f"### {study['title']}\n\n{table}\n", encoding="utf-8")

    panels = {f"Ours: {header[1]}": {name: values_of(runs, metrics[0]) for name, runs in results.items()}}
    if published:
        panels[source] = {name: [value] for name, value in published.items()}
    if "against" in study:
        figure = _plot_against(study["title"], results, study["against"], metrics[0])
    else:
        figure = _plot(study["title"], list(results), panels)
    figure.savefig(f"{stem}.png", dpi=90)
    return table


def markdown(lines: list[list[str]]) -> str:
    """A table whose first line is its header."""
    header, *body = lines
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *body]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def values_of(runs: list[dict[str, dict]], metric: str) -> list[float]:
    task, _, name = metric.partition("/")
    return [value for scores in runs if (value := scores.get(task, {}).get(name)) is not None]


def _spread(values: list[float]) -> str:
    """The mean, and with several seeds their standard deviation."""
    if not values:
        return ""
    return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")


def _plot(title: str, names: list[str], panels: dict[str, dict[str, list[float]]]) -> Figure:
    """A dot per seed. Ours and the published figures come from different data, so each has its own axis."""
    figure = Figure(figsize=(3 + 3.5 * len(panels), 1.3 + 0.35 * len(names)), layout="constrained")
    figure.suptitle(plot_text(title, 90))
    for axes, (label, values) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items(), strict=True
    ):
        for position, name in enumerate(names):
            axes.plot(values.get(name, []), [position] * len(values.get(name, [])), "o", color="tab:blue")
        axes.set(xlabel=plot_text(label, 50), ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), [plot_text(name, 44) for name in names])
        axes.margins(x=0.15)
        axes.grid(alpha=0.3)
    return figure


def _plot_against(title: str, results: Results, x: str, y: str) -> Figure:
    """One metric against another, with a colour per row."""
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, runs in results.items():
        if len(values_of(runs, x)) == len(values_of(runs, y)):
            axes.plot(values_of(runs, x), values_of(runs, y), "o", label=plot_text(name, 44))
    axes.set(title=plot_text(title, 90), xlabel=plot_text(x, 50), ylabel=plot_text(y, 50))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    return figure
