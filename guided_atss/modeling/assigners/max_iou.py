"""Assignment by fixed IoU thresholds, as in Faster R-CNN, RetinaNet and Guided Anchoring."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...ops.boxes import iou_of_sides
from ...ops.pyramid import take
from ..anchors import Anchors
from ..structures import BACKGROUND, IGNORED, GroundTruth
from .common import CHUNK, centered_inside


class IoUAssigner:
    """An anchor is positive for the object it overlaps most, and each object also claims its own best anchors.

    Args:
        positive: the least IoU of a positive anchor.
        negative: anchors below this are background; those between the two are ignored.
        floor: the least IoU at which an object claims its best anchors.
        reassign: a claimed anchor goes to its claimant, the last of several, as in MMDetection. Otherwise it is
            positive for the object that it overlaps most, as in Detectron2 and the ATSS paper.
        inside_only: ignore a positive anchor whose centre lies outside its object. ``match`` knows no centres.
    """

    def __init__(
        self, *, positive: float, negative: float, floor: float = 0.0, reassign: bool = True, inside_only: bool = False
    ) -> None:
        if negative > positive:
            raise ValueError(f"the negative threshold {negative} is above the positive one, {positive}")
        self.positive, self.negative, self.floor = positive, negative, floor
        self.reassign, self.inside_only = reassign, inside_only

    def __call__(self, anchors: Anchors, gt: GroundTruth) -> Tensor:
        sides = anchors.boxes.mT.contiguous()[:, :, None].unbind(1)  # 4 x (1 | N, 1, R)
        matches = self.match(lambda boxes: iou_of_sides(sides, boxes[:, :, None].unbind(-1)), anchors.valid, gt)
        if self.inside_only:
            inside = centered_inside(anchors.boxes, take(gt.boxes, matches.clamp(min=0)))
            matches = matches.masked_fill((matches >= 0) & ~inside, IGNORED)
        return matches

    def match(self, measure: Callable[[Tensor], Tensor], valid: Tensor, gt: GroundTruth) -> Tensor:
        """Apply the rule to any overlap: ``measure`` takes ``(N, m, 4)`` boxes and gives ``(N, m, R)``."""
        boxes = gt.boxes * gt.valid[..., None]  # an empty box overlaps nothing
        best = boxes.new_zeros(valid.shape)
        owner = claimant = torch.full_like(valid, BACKGROUND, dtype=torch.int32)
        for first in range(0, boxes.shape[1], CHUNK):
            overlaps = measure(boxes[:, first : first + CHUNK]) * valid[:, None]
            objects = torch.arange(first, first + overlaps.shape[1], device=boxes.device, dtype=torch.int32)[:, None]

            highest = overlaps.amax(1)
            nearest = torch.where(overlaps == highest[:, None], objects, boxes.shape[1]).amin(1)
            owner, best = torch.where(highest > best, nearest, owner), best.maximum(highest)

            own_best = overlaps.amax(2, keepdim=True)
            own_best = torch.where((own_best >= self.floor) & (own_best > 0), own_best, torch.inf)
            claimant = claimant.maximum(torch.where(overlaps == own_best, objects, BACKGROUND).amax(1))

        matches = torch.where(best >= self.positive, owner, torch.where(best < self.negative, BACKGROUND, IGNORED))
        matches = torch.where(claimant >= 0, claimant if self.reassign else owner, matches)
        return torch.where(valid, matches, IGNORED).long()
