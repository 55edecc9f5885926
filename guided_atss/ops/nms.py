"""Non-maximum suppression over a batch, with a result of fixed shape."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms as greedy_nms

from .kernels import use_kernel

DROPPED = -1.0  # the score of a candidate that takes no part
CPU_CHUNK = 128  # candidates per call; a call compares all its pairs, so small groups share one and large ones do not
DEVICE_CHUNK = 20480  # candidates per call; each call waits for the device, and takes a bit for each pair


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
    if use_kernel("nms", boxes):
        from . import nms_triton

        return nms_triton.nms(boxes, scores, groups, iou_threshold, limit)
    live = scores >= 0
    scores, boxes = scores.where(live, DROPPED), boxes.where(live[..., None], 0)  # an empty box overlaps nothing
    groups = groups * len(boxes) + torch.arange(len(boxes), device=boxes.device)[:, None]  # apart in each image
    kept = torch.zeros(live.numel(), dtype=torch.bool, device=live.device)
    for chunk in _whole_groups(groups, live) if boxes.is_cpu else _whole_images(live):
        candidates = boxes.flatten(0, 1)[chunk], scores.flatten()[chunk], groups.flatten()[chunk]
        kept.index_fill_(0, chunk[_survivors(*candidates, iou_threshold)], True)

    best, order = scores.where(kept.view_as(live), DROPPED).sort(descending=True, stable=True)
    survivors = order.where(best >= 0, -1)[:, :limit]
    return F.pad(survivors, (0, limit - survivors.shape[1]), value=-1)


def _survivors(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """Each group moves to a place of its own, in float64 so that the move rounds nothing."""
    places = groups.double()[:, None] * (boxes.max() - boxes.min() + 1).ceil()
    return greedy_nms(boxes + places, scores.double(), iou_threshold)


def _whole_groups(groups: Tensor, live: Tensor) -> Iterator[Tensor]:
    """Flat indices of the live candidates, in chunks that cut no group."""
    index = live.flatten().nonzero()[:, 0]
    sorted_groups, order = groups.flatten()[index].sort(stable=True)
    starts = torch.searchsorted(sorted_groups, sorted_groups[::CPU_CHUNK].contiguous()).unique()
    return filter(len, index[order].tensor_split(starts))


def _whole_images(live: Tensor) -> Iterator[Tensor]:
    """Flat indices of all candidates, in chunks that cut no image. Finding the live ones would wait for the device."""
    candidates = max(1, live.shape[1])
    index = torch.arange(live.numel(), device=live.device)
    return filter(len, index.split(max(1, DEVICE_CHUNK // candidates) * candidates))


@nms.register_fake
def _(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, limit: int) -> Tensor:
    return groups.new_empty(boxes.shape[0], limit)
