"""One label for each object. NMS works within a class, so a model that hesitates reports an object twice."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from .detections import Detections, pairwise_iou

SAME_BOX_IOU = 0.7
SHARING = 0.02  # of the rarer class's boxes: more than the odd slip of a labeller
CHUNK = 256  # boxes that are compared with their neighbours at once


def classes_that_share_boxes(records: Iterable[dict]) -> list[list[int]]:
    """The pairs of classes that the labels put on one box, as "person" and "rider"."""
    counts: Counter[int] = Counter()
    shared: Counter[tuple[int, int]] = Counter()
    for record in records:
        objects = [a for a in record["annotations"] if not a.get("iscrowd")]
        classes = [a["category_id"] for a in objects]
        counts.update(classes)
        if len(set(classes)) > 1:
            for one, other in _coinciding(np.array([a["bbox"] for a in objects], float), np.array(classes)).tolist():
                shared[min(classes[one], classes[other]), max(classes[one], classes[other])] += 1
    return [list(pair) for pair in sorted(shared) if shared[pair] >= SHARING * min(counts[index] for index in pair)]


def with_one_label(found: Detections, shared_classes: Iterable[Sequence[int]]) -> Detections:
    """Less each detection whose box a better one of another class has, unless the two classes may share it."""
    pairs = _coinciding(found.boxes, found.classes)
    if not len(pairs):
        return found
    allowed, order = set(map(frozenset, shared_classes)), np.argsort(-found.scores, kind="stable")
    kept, classes = np.ones(len(found), bool), found.classes.tolist()
    ranks = np.sort(order.argsort()[pairs], axis=1)
    for better, worse in order[ranks[ranks[:, 0].argsort()]].tolist():
        if kept[better] and frozenset((classes[better], classes[worse])) not in allowed:
            kept[worse] = False
    return found[kept]


def _coinciding(boxes: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """``(P, 2)`` indices of the pairs of two classes on one box. A sweep from the left keeps a large photo cheap."""
    order, pairs = boxes[:, 0].argsort(), [np.empty((0, 2), int)]
    boxes, classes = boxes[order], classes[order]
    for start in range(0, len(boxes), CHUNK):
        ours = slice(start, start + CHUNK)
        near = slice(start, boxes[:, 0].searchsorted(boxes[ours, 2].max()))
        same = (pairwise_iou(boxes[ours], boxes[near]) > SAME_BOX_IOU) & (classes[ours, None] != classes[near])
        pairs.append(start + np.argwhere(np.triu(same, 1)))
    return order[np.concatenate(pairs)]
