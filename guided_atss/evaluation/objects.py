"""A record's labelled objects and a model's detections as tensors, and the pairing of the two."""

from collections.abc import Mapping
from typing import Any

import torch
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor

Record = dict[str, Any]  # a Detectron2 dataset dict whose boxes are XYXY


def area_of(annotation: dict[str, Any]) -> float:
    """The stated area, which in COCO is the mask's, or else the box's."""
    x0, y0, x1, y1 = annotation["bbox"]
    return float(annotation.get("area", (x1 - x0) * (y1 - y0)))


def objects_of(record: Record) -> Instances:
    """The ``gt_boxes``, ``gt_classes`` and ``areas`` of what there is to find, which leaves out crowd regions."""
    annotations = [a for a in record.get("annotations", ()) if not a.get("iscrowd")]
    return Instances(
        (record["height"], record["width"]),
        gt_boxes=Boxes(torch.tensor([list(a["bbox"]) for a in annotations], dtype=torch.float32)),
        gt_classes=torch.tensor([a["category_id"] for a in annotations], dtype=torch.int64),
        areas=torch.tensor([area_of(a) for a in annotations]),
    )


def as_detections(output: Mapping[str, Any]) -> Instances:
    """The ``pred_boxes``, ``scores`` and ``pred_classes`` in any model's output. Proposals have the one class 0."""
    if "instances" in output:
        return output["instances"]
    proposals = output["proposals"]
    scores = proposals.objectness_logits.sigmoid()
    classes = torch.zeros_like(scores, dtype=torch.int64)
    return Instances(proposals.image_size, pred_boxes=proposals.proposal_boxes, scores=scores, pred_classes=classes)


def found_key(output: Mapping[str, Any]) -> str:
    """The key under which a model's output holds its boxes."""
    return "instances" if "instances" in output else "proposals"


def pair_up(objects: Boxes, predicted: Boxes, min_iou: float = 0.5) -> tuple[Tensor, Tensor, Tensor]:
    """Pairs boxes one to one, the highest overlap first. Gives each pair's object, predicted box and IoU."""
    iou = pairwise_iou(objects, predicted)
    candidates = (iou >= min_iou).nonzero()
    best_first = iou[candidates.unbind(1)].argsort(descending=True, stable=True)
    box_of: dict[int, int] = {}
    taken = set()
    for row, column in candidates[best_first].tolist():
        if row not in box_of and column not in taken:
            box_of[row] = column
            taken.add(column)
    rows, columns = torch.tensor([list(box_of), list(box_of.values())], dtype=torch.int64)
    return rows, columns, iou[rows, columns]
