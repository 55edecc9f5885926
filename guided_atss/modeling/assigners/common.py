"""Steps that several assigners share."""

import torch
from torch import Tensor

from ...ops.boxes import centers, distances
from ..structures import MIN_OBJECT_SLOTS, GroundTruth

INSIDE_MARGIN = 0.01  # pixels
CHUNK = MIN_OBJECT_SLOTS  # objects compared with all anchors at once, which bounds memory


def centered_inside(anchor_boxes: Tensor, boxes: Tensor) -> Tensor:
    """Whether each anchor's centre lies inside its box."""
    return distances(centers(anchor_boxes), boxes).amin(-1) > INSIDE_MARGIN


def positives_per_object(matches: Tensor, gt: GroundTruth) -> Tensor:
    """``(N, M)`` counts of the anchors matched to each object."""
    return torch.zeros_like(gt.classes).scatter_add(1, matches.clamp(min=0), (matches >= 0).long())
