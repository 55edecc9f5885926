"""Recall of proposals and of guided anchors. Each image is reduced to a few counts, which add up over a data set."""

from collections import Counter
from collections.abc import Sequence

import torch
from detectron2.structures import Boxes, Instances, pairwise_iou

from ..modeling.dense.guidance import LevelGuidance
from .objects import pair_up

Scores = dict[str, float | None]

IOU_THRESHOLDS = torch.arange(50, 100, 5) / 100
ANY_AREA = (0, float("inf"))
# name: (the number of proposals, the range of object areas)
RECALLS = {
    "AR@100": (100, ANY_AREA),
    "AR@300": (300, ANY_AREA),
    "AR@1000": (1000, ANY_AREA),
    "ARs@1000": (1000, (0, 32**2)),
    "ARm@1000": (1000, (32**2, 96**2)),
    "ARl@1000": (1000, (96**2, float("inf"))),
}


def percent(part: float, whole: float) -> float | None:
    return 100 * part / whole if whole else None


def count_proposals(objects: Instances, proposals: Instances) -> Counter[str]:
    """Per recall, the (object, IoU threshold) cases that there are and those that the proposals meet.

    Detectron2's own routine leaves out an image that has no proposals, which flatters a filter that keeps nothing.
    """
    ranked = proposals.proposal_boxes[proposals.objectness_logits.argsort(descending=True, stable=True)].to("cpu")
    counts: Counter[str] = Counter()
    for name, (limit, (low, high)) in RECALLS.items():
        wanted = objects.gt_boxes[(low <= objects.areas) & (objects.areas <= high)]
        *_, iou = pair_up(wanted, ranked[:limit])
        counts[f"{name} met"] = int((iou[:, None] >= IOU_THRESHOLDS).sum())
        counts[f"{name} cases"] = len(wanted) * len(IOU_THRESHOLDS)
    return counts


def proposal_scores(counts: Counter[str]) -> Scores:
    return {name: percent(counts[f"{name} met"], counts[f"{name} cases"]) for name in RECALLS}


def count_guidance(objects: Instances, guidance: Sequence[LevelGuidance]) -> Counter[str]:
    """What the location filter keeps, and the objects that only anchors which it drops would cover."""
    anchors = Boxes(torch.cat([level.anchors.reshape(-1, 4) for level in guidance]))
    kept = torch.cat([level.kept.flatten() for level in guidance])
    lost = 0
    for boxes in objects.gt_boxes.tensor.to(anchors.device).split(128):  # chunks bound the IoU matrix
        covers = pairwise_iou(Boxes(boxes), anchors) >= 0.5
        lost += int((covers.any(1) & ~(covers & kept).any(1)).sum())
    return Counter(images=1, cells=len(kept), kept=int(kept.sum()), objects=len(objects), lost=lost)


def guidance_scores(counts: Counter[str]) -> Scores:
    return {
        "anchors_per_image": counts["kept"] / counts["images"],
        "cells_kept_percent": percent(counts["kept"], counts["cells"]),
        "objects_lost_percent": percent(counts["lost"], counts["objects"]),
    }
