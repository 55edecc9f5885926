"""Adaptive Training Sample Selection (Zhang et al., CVPR 2020, algorithm 1)."""

import torch
from torch import Tensor

from ...ops.boxes import centers, iou
from ...ops.pyramid import take
from ..anchors import Anchors
from ..structures import BACKGROUND, IGNORED, GroundTruth
from .common import centered_inside, positives_per_object

RESCUE_ROUNDS = 3  # objects that want the same free anchor take turns


class ATSSAssigner:
    """Each object sets its own IoU threshold from the anchors nearest to it.

    Args:
        topk: cells per level that are candidates for an object.
        match_every_object: give an object that the rule leaves with no positive its best free candidate.
            The paper does not, and so never learns about half of the objects under 8 pixels.
    """

    def __init__(self, *, topk: int = 9, match_every_object: bool = False) -> None:
        if topk < 1:
            raise ValueError(f"topk must be at least 1, not {topk}")
        self.topk, self.match_every_object = topk, match_every_object

    def __call__(self, anchors: Anchors, gt: GroundTruth) -> Tensor:
        candidates, exists = self.candidates(anchors, gt)  # (N, M, C)
        candidate_boxes, boxes = take(anchors.boxes, candidates), gt.boxes[:, :, None]
        overlaps = iou(candidate_boxes, boxes) * exists

        count = exists.sum(-1, keepdim=True)
        mean = overlaps.sum(-1, keepdim=True) / count.clamp(min=1)
        variance = ((overlaps - mean).square() * exists).sum(-1, keepdim=True) / (count - 1).clamp(min=1)
        positive = exists & (overlaps >= mean + variance.sqrt()) & centered_inside(candidate_boxes, boxes)

        matches = _settle(candidates, overlaps, positive, torch.where(anchors.valid, BACKGROUND, IGNORED))
        for _ in range(RESCUE_ROUNDS if self.match_every_object else 0):
            unmatched = positives_per_object(matches, gt)[..., None] == 0
            free = exists & unmatched & (take(matches, candidates) == BACKGROUND)
            best, choice = torch.where(free, overlaps, 0).max(-1, keepdim=True)  # equal IoU: the nearer cell
            matches = _settle(candidates.gather(-1, choice), best, best > 0, matches)
        return matches

    def candidates(self, anchors: Anchors, gt: GroundTruth) -> tuple[Tensor, Tensor]:
        """The anchors of the nearest cells of every level, and which of them exist."""
        cells, exists = (part.flatten(2)[..., None] for part in nearest_cells(centers(gt.boxes), anchors, self.topk))
        candidates = cells * anchors.per_cell + torch.arange(anchors.per_cell, device=cells.device)
        return candidates.flatten(2), exists.expand_as(candidates).flatten(2) & gt.valid[..., None]


def nearest_cells(points: Tensor, anchors: Anchors, k: int) -> tuple[Tensor, Tensor]:
    """The ``(N, M, L, k)`` valid cells of each level nearest each point, and which of them exist.

    They lie within the k nearest rows and columns, so only that window is searched. The lowest index wins a tie.
    """
    stride, width, start = anchors.level_table()[..., None].unbind(1)  # (L, 1)
    points = points[:, :, None] / stride - anchors.levels[0].offset  # (N, M, L, 2), in cells
    size = torch.stack([level.valid_size for level in anchors.levels], 1)[:, None]
    first = (points - k / 2).ceil().long().minimum(size - k).clamp(min=0)
    lines = first[..., None] + torch.arange(k, device=points.device)  # (N, M, L, 2, k): columns, then rows
    dx2, dy2 = torch.where(lines < size[..., None], (lines - points[..., None]).square(), torch.inf).unbind(3)
    distance, order = (dy2[..., None] + dx2[..., None, :]).flatten(3).sort(stable=True)
    exists, order = distance[..., :k] < torch.inf, order[..., :k]
    cells = start + (first[..., 1:] + order // k) * width + first[..., :1] + order % k
    return cells * exists, exists


def _settle(candidates: Tensor, overlaps: Tensor, claimed: Tensor, matches: Tensor) -> Tensor:
    """Give each claimed anchor to the object it overlaps most, the first on ties; the rest keep their ``matches``."""
    slots = candidates.shape[1]
    objects = torch.arange(slots, device=candidates.device)[:, None]
    index, bids = candidates.flatten(1), torch.where(claimed, overlaps, -1).flatten(1)
    highest = bids.new_zeros(matches.shape).scatter_reduce(1, index, bids, "amax")
    winners = torch.where(overlaps == take(highest, candidates), objects, slots).masked_fill(~claimed, slots)
    winner = torch.full_like(matches, slots).scatter_reduce(1, index, winners.flatten(1), "amin")
    return torch.where(winner < slots, winner, matches)
