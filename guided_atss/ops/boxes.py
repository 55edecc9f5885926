"""Box geometry. Boxes are continuous ``(..., 4)`` corners x1, y1, x2, y2, and leading axes broadcast."""

from collections.abc import Sequence

import torch
from torch import Tensor

MIN_AREA = 1e-6  # floor under a divisor, so that empty boxes overlap nothing


def centers(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Tensor) -> Tensor:
    width, height = sizes(boxes).unbind(-1)
    return width * height


def nonempty(boxes: Tensor) -> Tensor:
    return (sizes(boxes) > 0).all(-1)


def around(points: Tensor, box_sizes: Tensor) -> Tensor:
    """Boxes of the given widths and heights, centred on ``points``."""
    return torch.cat([points - box_sizes / 2, points + box_sizes / 2], -1)


def distances(points: Tensor, boxes: Tensor) -> Tensor:
    """From each point to its box's left, top, right and bottom side; negative beyond that side."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def clip(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Cut ``(N, R, 4)`` boxes to their images, of ``(N, 2)`` heights and widths."""
    height, width = image_sizes.to(boxes.dtype).unbind(-1)
    return boxes.clamp(min=0).minimum(torch.stack([width, height, width, height], -1)[:, None])


def iou(a: Tensor, b: Tensor) -> Tensor:
    return iou_of_sides(a.unbind(-1), b.unbind(-1))


def iou_of_sides(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    """IoU with x1, y1, x2, y2 as four tensors, so that on a grid x may vary by column alone and y by row."""
    intersection, union = _intersection_and_union(a, b)
    return intersection / union


def giou(a: Tensor, b: Tensor) -> Tensor:
    """Generalised IoU (Rezatofighi et al., CVPR 2019)."""
    intersection, union = _intersection_and_union(a.unbind(-1), b.unbind(-1))
    hull = torch.cat([a[..., :2].minimum(b[..., :2]), a[..., 2:].maximum(b[..., 2:])], -1)
    hull_area = area(hull).clamp(min=MIN_AREA)
    return intersection / union - (hull_area - union) / hull_area


def _intersection_and_union(a: Sequence[Tensor], b: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a, b
    width = (ax2.minimum(bx2) - ax1.maximum(bx1)).clamp(min=0)
    height = (ay2.minimum(by2) - ay1.maximum(by1)).clamp(min=0)
    intersection = width * height
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection
    return intersection, union.clamp(min=MIN_AREA)
