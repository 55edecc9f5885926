"""Small labelled sets and model outputs for the evaluation tests."""

from collections import namedtuple

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from guided_atss.evaluation.coco import Evaluator

SIZE = 256
Level = namedtuple("Level", "stride location anchors kept")


def record(image_id, boxes, classes=None, crowd=(), **fields):
    annotations = [
        dict(bbox=list(box), bbox_mode=0, category_id=classes[i] if classes else 0, iscrowd=int(i in crowd))
        for i, box in enumerate(boxes)
    ]
    defaults = dict(file_name=f"{image_id}.png", height=SIZE, width=SIZE)
    return defaults | dict(image_id=image_id, annotations=annotations) | fields


def as_boxes(boxes):
    return Boxes(torch.tensor(np.array(boxes), dtype=torch.float32))


def detections(boxes, classes=None, scores=None, size=(SIZE, SIZE)):
    return Instances(
        size,
        pred_boxes=as_boxes(boxes),
        pred_classes=torch.tensor(classes or [0] * len(boxes), dtype=torch.int64),
        scores=torch.tensor(scores or [0.9] * len(boxes)),
    )


def proposals(boxes, logits=None):
    logits = torch.tensor(logits or [0.0] * len(boxes))
    return Instances((SIZE, SIZE), proposal_boxes=as_boxes(boxes), objectness_logits=logits)


def evaluated(records, outputs, classes=("thing",), **options):
    """The evaluator after a pass over ``outputs``, and its results."""
    evaluator = Evaluator(records, classes, **options)
    evaluator.process(records, outputs)
    return evaluator, evaluator.evaluate()


def random_boxes(rng, count):
    corners = rng.integers(0, SIZE // 2, (count, 2))
    return np.hstack([corners, corners + rng.integers(8, SIZE // 2, (count, 2))]).tolist()


def near(rng, boxes, copies):
    """Copies of ``boxes``, each side moved a little."""
    boxes = np.tile(np.reshape(boxes, (-1, 4)), (copies, 1))
    return (boxes + rng.integers(-12, 13, boxes.shape) / 4).tolist()


def random_case(rng, num_classes=3):
    """Records with crowds, and detections with hits, duplicates, wrong classes, strays and tied scores."""
    records, outputs = [], []
    for image_id in rng.permutation(50)[:4].tolist():
        boxes = random_boxes(rng, rng.integers(0, 7))
        classes = rng.integers(0, num_classes, len(boxes)).tolist()
        records.append(record(image_id, boxes, classes, crowd=np.flatnonzero(rng.random(len(boxes)) < 0.2)))
        found = near(rng, boxes, 2) + random_boxes(rng, 3)
        guesses = classes + rng.integers(0, num_classes, len(boxes) + 3).tolist()
        outputs.append({"instances": detections(found, guesses, (rng.integers(1, 16, len(found)) / 16).tolist())})
    return records, outputs
