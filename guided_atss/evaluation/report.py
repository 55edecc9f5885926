"""The pictures and tables that explain a scored detector."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path

import numpy as np
from detectron2.structures import Boxes
from PIL import Image

from ..data.images import read_image
from ..data.sheet import shown_part
from ..utils.console import logger
from ..utils.files import staging
from ..utils.text import Cell, printable, table
from .coco import Evaluator
from .diagnosis import Diagnosis, OperatingPoint
from .drawing import PANEL, Canvas, draw_detections, draw_guidance, labels_of, plot_text, save_jpeg, tile
from .label_errors import Suspect, rank_suspects
from .objects import Record, found_key
from .plots import plot_confusion, plot_precision_recall, plot_training
from .tables import write_csv

__all__ = ["REPORT_FILES", "plot_training", "write_examples", "write_report"]

EXAMPLES = 8
EXAMPLE_THRESHOLD = 0.3
DETECTION_FILES = tuple(f"detections_{number}.jpg" for number in range(1, EXAMPLES + 1))
ANCHORS_FILE = "anchors.jpg"
EXAMPLE_FILES = (*DETECTION_FILES, ANCHORS_FILE)
# All that write_report and write_examples may write
REPORT_FILES = (
    "confusion_matrix.csv",
    "confusion_matrix.png",
    "label_errors.csv",
    "label_errors.jpg",
    "precision_recall.png",
    "thresholds.csv",
    "thresholds.txt",
    "worst_images.png",
    *EXAMPLE_FILES,
)
WORST_IMAGES = 6
DRAWN_SUSPECTS = 20
MAX_PRINTED_CLASSES = 30
COLUMNS = ("Class", "Objects", "Threshold", "Precision", "Recall", "F1")
SUSPECT_COLUMNS = ("File", "Labelled as", "Detected as", "Confidence", "Score", "x0", "y0", "x1", "y1")
GREEN, YELLOW, RED = (0.1, 0.9, 0.2), (1.0, 0.85, 0.0), (1.0, 0.15, 0.15)


def write_report(evaluator: Evaluator, output_dir: str | Path) -> str:
    """Writes the report on the detections of the last ``evaluate()``, and returns its table of thresholds.

    Where no detector was scored (a proposal network, or not the main process) it writes nothing and returns "".
    """
    if not evaluator.detections:
        return ""
    folder = Path(output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    diagnosis = Diagnosis(evaluator)
    classes, matrix = diagnosis.classes, diagnosis.confusion()

    names = [*classes, ""]
    pairs = [(names[row], names[column], matrix[row, column]) for row, column in np.argwhere(matrix)]
    _write_csv(folder / "confusion_matrix.csv", ("Labelled as", "Detected as", "Count"), pairs)
    _write_csv(folder / "thresholds.csv", COLUMNS, map(_row, classes, diagnosis.by_class))
    suspects = rank_suspects(evaluator.records, evaluator.detections)
    _write_csv(folder / "label_errors.csv", SUSPECT_COLUMNS, (_suspect_row(suspect, classes) for suspect in suspects))
    summary = _summary(diagnosis)
    (folder / "thresholds.txt").write_text(summary + "\n", encoding="utf-8")

    with optional_picture(folder / "precision_recall.png") as path:
        plot_precision_recall(diagnosis, path)
    with optional_picture(folder / "confusion_matrix.png") as path:
        plot_confusion(matrix, classes, diagnosis.threshold, path)
    with optional_picture(folder / "worst_images.png") as path:
        _draw_worst_images(diagnosis, path)
    if suspects:
        with optional_picture(folder / "label_errors.jpg") as path:
            _draw_suspects(suspects[:DRAWN_SUSPECTS], classes, path)
    return summary


def write_examples(outputs: Iterable[tuple[Record, dict]], classes: Sequence[str], output_dir: str | Path) -> None:
    """Draws a model's outputs on their records' images, of which the first ``EXAMPLES`` count.

    The first output's "guidance", if it has any, gets a picture too.
    """
    for name, (record, output) in zip(DETECTION_FILES, outputs, strict=False):
        found = output[found_key(output)]
        if found.has("scores"):
            found = found[found.scores >= EXAMPLE_THRESHOLD]
        with optional_picture(Path(output_dir, name)) as path, path.open("wb") as file:
            save_jpeg(draw_detections(read_image(record["file_name"]), found, classes), file)
        if name == DETECTION_FILES[0] and "guidance" in output:
            with optional_picture(Path(output_dir, ANCHORS_FILE)) as path, path.open("wb") as file:
                save_jpeg(draw_guidance(read_image(record["file_name"]), output["guidance"]), file)


@contextmanager
def optional_picture(path: Path) -> Iterator[Path]:
    """A place to draw ``path`` in. A picture that fails is named and left out, and costs no other result."""
    try:
        with staging(path) as partial:
            yield partial
    except Exception as error:
        logger.warning(
            printable(f"{path.name} is left out, since it could not be drawn: {str(error) or 'out of memory'}")
        )


def _row(name: str, point: OperatingPoint) -> list[Cell]:
    objects, threshold, *scores = astuple(point)
    shown = None if threshold is None else f"{threshold:.2f}"
    return [name, objects, shown, *(score and round(score, 1) for score in scores)]


def _suspect_row(suspect: Suspect, classes: Sequence[str]) -> list[Cell]:
    """The box is the label's where there is one."""
    label = suspect.label
    name, box = (classes[label["category_id"]], label["bbox"]) if label else ("", suspect.box)
    numbers = round(suspect.confidence, 3), round(suspect.score, 3), *(round(value, 1) for value in box)
    return [suspect.record["file_name"], name, classes[suspect.detected], *numbers]


def _summary(diagnosis: Diagnosis) -> str:
    points = list(zip(diagnosis.classes, diagnosis.by_class, strict=True))
    heading = "Each class at the score threshold that gives its best F1, at IoU 0.5:"
    if len(points) > MAX_PRINTED_CLASSES:
        points = sorted(points, key=lambda named: (not named[1].objects, named[1].f1))[:MAX_PRINTED_CLASSES]
        heading = f"{heading[:-1]} (the {len(points)} weakest; thresholds.csv has all):"
    rows = [_row(*named) for named in (*points, ("All, at one threshold", diagnosis.overall))]
    advice = f"Suggested threshold: {diagnosis.threshold:.2f}"
    if diagnosis.overall.threshold is None:
        advice = "No detection matches a labelled object, so there is no threshold to suggest."
    return "\n".join([heading, table(COLUMNS, rows), advice])


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    with path.open("wb") as file:
        write_csv(file, header, rows)


def _draw_worst_images(diagnosis: Diagnosis, path: Path) -> None:
    """The images with the most mistakes: their labels, and beside them the detections. Only mistakes are named."""
    missed, wrong = diagnosis.mistakes()
    panels, captions = [], []
    for index in np.argsort(-(missed + wrong), kind="stable")[:WORST_IMAGES]:
        file_name = diagnosis.records[index]["file_name"]
        objects, found, photo = diagnosis.objects[index], diagnosis.detections(index), read_image(file_name)
        lost = objects.gt_boxes.tensor[objects.found_at < diagnosis.threshold]
        mistakes = [{"bbox": box} for box in [*lost.tolist(), *found.pred_boxes.tensor[~found.right].tolist()]]
        x, y, width, height = shown_part(diagnosis.records[index] | {"annotations": mistakes})
        for instances, boxes, good, colour in (
            (objects, objects.gt_boxes, objects.found_at >= diagnosis.threshold, YELLOW),
            (found, found.pred_boxes, found.right, RED),
        ):
            canvas = Canvas(photo[y : y + height, x : x + width], PANEL)
            boxes = Boxes(boxes.tensor - boxes.tensor.new_tensor([x, y, x, y]))
            boxes.clip((height, width))
            shown = boxes.nonempty()
            instances, boxes, good = instances[shown], boxes[shown], good[shown]
            canvas.add_boxes(boxes[good], [GREEN] * int(good.sum()))
            canvas.add_boxes(
                boxes[~good], [colour] * int((~good).sum()), labels_of(instances[~good], diagnosis.classes)
            )
            panels.append(canvas.picture())
        captions += [
            f"{plot_text(Path(file_name).name, 28)}: {len(objects)} labels, {missed[index]} missed (yellow)",
            f"{len(found)} detections at score ≥ {diagnosis.threshold:.2f}, {wrong[index]} wrong (red)",
        ]
    Image.fromarray(tile(panels, captions, columns=4)).save(path)


def _draw_suspects(suspects: Sequence[Suspect], classes: Sequence[str], path: Path) -> None:
    """Each with its surroundings: the detection in red, a label that it contradicts in yellow, and others in green."""
    panels, captions = [], []
    for rank, suspect in enumerate(suspects, 1):
        record, label, box = suspect.record, suspect.label, np.array(suspect.box)
        photo, (width, height) = np.array([record["width"], record["height"]]), box[2:] - box[:2]
        sides = np.minimum(np.array([3, 2]) * max(height, width / 1.5, 32) * 1.25, photo).astype(int)
        x, y = ((box[:2] + box[2:] - sides) / 2).clip(0, photo - sides).astype(int)
        canvas = Canvas(read_image(record["file_name"])[y : y + sides[1], x : x + sides[0]], PANEL)
        others = np.reshape([a["bbox"] for a in record["annotations"] if a is not label], (-1, 4))
        canvas.add_boxes(others - (x, y, x, y), [GREEN] * len(others))
        if label:
            canvas.add_boxes(np.array([label["bbox"]]) - (x, y, x, y), [YELLOW])
        canvas.add_boxes(box[None] - (x, y, x, y), [RED], [f"{classes[suspect.detected]}?"])
        panels.append(canvas.picture())
        said = f"labelled {plot_text(classes[label['category_id']], 16)}" if label else "no label"
        captions.append(f"{rank}. {plot_text(Path(record['file_name']).name, 28)}: {said}")
    with path.open("wb") as file:
        save_jpeg(tile(panels, captions, columns=4), file)
