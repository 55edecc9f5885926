"""Non-maximum suppression over a batch, with a result of fixed shape."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from .kernels import use_kernels

DROPPED = -1.0  # the score of a candidate that takes no part


@torch.library.custom_op("guided_atss::nms", mutates_args=())
def nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, limit: int) -> Tensor:
    """Greedy suppression within each group of each image.

    Args:
        boxes: ``(N, C, 4)`` candidates.
        scores: ``(N, C)``; a negative score drops its candidate.
        groups: ``(N, C)``; only boxes of one group (a class, or a pyramid level) suppress each other.

    Returns:
        ``(N, limit)`` indices of the survivors, best first, then -1.
    """
    if use_kernels(boxes):
        from . import nms_triton

        return nms_triton.nms(boxes, scores, groups, iou_threshold, limit)
    survivors = groups.new_full((len(boxes), limit), -1)
    for image, row in enumerate(survivors):
        live = (scores[image] >= 0).nonzero()[:, 0]
        kept = batched_nms(boxes[image, live], scores[image, live], groups[image, live], iou_threshold)[:limit]
        row[: len(kept)] = live[kept]
    return survivors


@nms.register_fake
def _(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, limit: int) -> Tensor:
    return groups.new_empty(boxes.shape[0], limit)
