"""Pascal VOC's AP50, by the rules of its development kit. Detectron2's evaluator needs that benchmark's own folders."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .detections import Row, pairwise_iou
from .objects import Record
from .recall import Scores

MIN_IOU = 0.5


def voc_scores(records: Sequence[Record], detections: Sequence[Sequence[Row]]) -> Scores:
    """The mean over the classes that have objects. A difficult object is one with ``iscrowd``."""
    objects: dict[int, int] = defaultdict(int)
    judged: dict[int, list[tuple[float, bool]]] = defaultdict(list)
    for record, rows in zip(records, detections, strict=True):
        for annotation in record["annotations"]:
            objects[annotation["category_id"]] += not annotation["iscrowd"]
        for label in {row["category_id"] for row in rows}:
            own = ([item for item in items if item["category_id"] == label] for items in (record["annotations"], rows))
            judged[label] += _judge(*own)
    precisions = [_average_precisions(judged[label], count) for label, count in objects.items() if count]
    means = (100 * np.mean(precisions, 0)).tolist() if precisions else [None, None]
    return dict(zip(["AP50", "AP50 (2007)"], means, strict=True))


def _judge(annotations: list[dict], rows: list[Row]) -> list[tuple[float, bool]]:
    """The score of each detection of one class in one image, and whether it is right.

    Unlike in COCO, a detection tries only the object that it overlaps most. If that is difficult, it is left out.
    """
    if not annotations:
        return [(row["score"], False) for row in rows]
    rows = sorted(rows, key=lambda row: -row["score"])
    boxes = np.array([row["bbox"] for row in rows], float)
    boxes[:, 2:] += boxes[:, :2]
    overlaps = pairwise_iou(boxes, np.array([annotation["bbox"] for annotation in annotations], float))
    judged, found = [], set()
    for row, nearest, iou in zip(rows, overlaps.argmax(1), overlaps.max(1), strict=True):
        if iou < MIN_IOU:
            judged.append((row["score"], False))
        elif not annotations[nearest]["iscrowd"]:
            judged.append((row["score"], nearest not in found))
            found.add(nearest)
    return judged


def _average_precisions(judged: list[tuple[float, bool]], objects: int) -> tuple[float, float]:
    """The area under the curve, as from 2010 on, and its mean at 11 recalls, as in 2007."""
    right = np.array([is_right for _, is_right in sorted(judged, key=lambda pair: -pair[0])], bool)
    found = right.cumsum()
    best_from = np.maximum.accumulate((found / np.arange(1, len(found) + 1))[::-1])[::-1]
    first_reaching = np.searchsorted(10 * found, np.arange(11) * objects)
    return best_from[right].sum() / objects, np.append(best_from, 0)[first_reaching].mean()
