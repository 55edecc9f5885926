"""The boxes of one image that overlap, without a matrix of all pairs: a large photo holds tens of thousands."""

import numpy as np

from .detections import pairwise_iou

CHUNK = 256  # boxes that are compared with their neighbours at once


def overlapping_pairs(boxes: np.ndarray, min_iou: float) -> np.ndarray:
    """``(P, 2)`` indices, each pair once, by a sweep from the left."""
    order, pairs = boxes[:, 0].argsort(), [np.empty((0, 2), int)]
    boxes = boxes[order]
    for start in range(0, len(boxes), CHUNK):
        ours = boxes[start : start + CHUNK]
        near = boxes[start : boxes[:, 0].searchsorted(ours[:, 2].max())]
        pairs.append(start + np.argwhere(np.triu(pairwise_iou(ours, near) > min_iou, 1)))
    return order[np.concatenate(pairs)]
