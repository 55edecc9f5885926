"""One label for each object. NMS works within a class, so a model that hesitates reports an object twice."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from .detections import Detections
from .overlaps import overlapping_pairs

SAME_BOX_IOU = 0.7
SHARING = 0.02  # of the rarer class's boxes: more than the odd slip of a labeller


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
    """``(P, 2)`` indices of the pairs of two classes on one box."""
    pairs = overlapping_pairs(boxes, SAME_BOX_IOU)
    return pairs[classes[pairs[:, 0]] != classes[pairs[:, 1]]]
