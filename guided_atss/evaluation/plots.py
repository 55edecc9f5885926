"""Charts of a training run and of a detector's mistakes."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .diagnosis import Diagnosis
from .drawing import plot_text

MAX_NAMED_CURVES = 12
MAX_MATRIX_CLASSES = 20
VALIDATION_SCORES = ("bbox/AP", "bbox/AP50", "segm/AP", "box_proposals/AR@100", "box_proposals/AR@1000")


def read_metrics(path: str | Path) -> dict[str, dict[int, float]]:
    """Each scalar in Detectron2's ``metrics.json``, by iteration. A resumed run's later value replaces the earlier."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for line in Path(path).read_text().splitlines():
        try:
            scalars = json.loads(line)
        except json.JSONDecodeError:  # a killed run can leave half a line
            continue
        for name, value in scalars.items():
            series[name][scalars["iteration"]] = value
    return {name: dict(sorted(values.items())) for name, values in series.items()}


def plot_training(metrics_json_path: str | Path, png_path: str | Path) -> None:
    """The total loss, its terms and the validation scores against the iteration."""
    series = read_metrics(metrics_json_path)
    wanted = {
        "Total loss": ("total_loss", "val/total_loss"),
        "Loss terms": [name for name in series if name.startswith("loss_")],
        "Validation scores (%)": VALIDATION_SCORES,
    }
    figure = Figure(figsize=(14, 4.2), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, len(wanted), sharex=True), wanted.items(), strict=True):
        for name in filter(series.__contains__, names):
            points = series[name]
            axes.plot(list(points), list(points.values()), marker="o" if len(points) < 30 else "", ms=4, label=name)
        axes.set(title=title, xlabel="Iteration")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
        else:
            axes.text(0.5, 0.5, "Not recorded", ha="center", color="grey", transform=axes.transAxes)
    figure.savefig(png_path)


def plot_precision_recall(diagnosis: Diagnosis, png_path: Path) -> None:
    """A curve for each class that has objects, and their mean. Of many classes, the weakest are named."""
    recall, curves = np.arange(101), 100 * diagnosis.curves
    weakest_first = [index for index in curves.mean(1).argsort(kind="stable") if diagnosis.by_class[index].objects]
    named, unnamed = weakest_first[:MAX_NAMED_CURVES], weakest_first[MAX_NAMED_CURVES:]

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(recall, curves[unnamed].T, color="0.85", linewidth=0.6)
    entries: list[tuple[str, np.ndarray, dict[str, Any]]] = [
        (plot_text(diagnosis.classes[index]), curves[index], dict(color=f"C{i}", linestyle="-" if i < 10 else "--"))
        for i, index in enumerate(named)
    ]
    if len(weakest_first) > 1:
        entries.append((f"Mean of {len(weakest_first)}", curves[weakest_first].mean(0), dict(color="k", linewidth=3)))
    lines = [axes.plot(recall, curve, **style)[0] for _, curve, style in entries]
    labels = [f"{curve.mean():.1f}  {name}" for name, curve, _ in entries]
    title = f"AP50 of the {len(named)} weakest" if unnamed else "AP50"
    figure.legend(lines[::-1], labels[::-1], loc="outside right upper", title=title, frameon=False)
    axes.set(title="Precision and recall at IoU 0.5", xlabel="Recall (%)", ylabel="Precision (%)")
    axes.set(xlim=(0, 101), ylim=(-1, 101))
    axes.grid(alpha=0.3)
    figure.savefig(png_path)


def plot_confusion(matrix: np.ndarray, classes: list[str], threshold: float, png_path: Path) -> None:
    """Counts, shaded by their share of the class. Of many classes, those with the most mistakes are shown."""
    title = f"Confusion at IoU 0.5 and score ≥ {threshold:.2f}"
    names = [plot_text(name) for name in classes]
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    shares[-1] = matrix[-1] / matrix.sum(0).clip(min=1)  # false alarms, out of the class's detections
    if len(classes) > MAX_MATRIX_CLASSES:
        mistakes = (matrix.sum(0) + matrix.sum(1) - 2 * matrix.diagonal())[:-1]
        worst = np.sort(np.argsort(-mistakes, kind="stable")[:MAX_MATRIX_CLASSES])
        shown = np.ix_([*worst, -1], [*worst, -1])
        matrix, shares, names = matrix[shown], shares[shown], [names[index] for index in worst]
        title += f"\nThe {len(worst)} of {len(classes)} classes with the most mistakes"

    side = 4.5 + 0.3 * len(matrix)
    figure = Figure(figsize=(side + 0.5, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(colormaps["Blues"](shares), aspect="auto")
    for row, column in zip(*matrix.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(matrix[row, column]), color=colour, size=9, ha="center", va="center")
    axes.set_xticks(range(len(matrix)), [*names, "(missed)"], rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(matrix)), [*names, "(no object)"])
    axes.set(title=title, xlabel="Detected as", ylabel="Labelled as")
    figure.savefig(png_path)
