"""Guided Anchoring (Wang et al., CVPR 2019): where anchors should be, and of what shape."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.boxes import area, around, centers, iou_of_sides, sizes
from ...ops.focal_loss import focal_loss
from ...ops.pyramid import flatten_levels, paint, take
from ..anchors import Anchors, Level, anchor_shapes
from ..assigners.max_iou import IoUAssigner
from ..structures import GroundTruth, LossTerm
from .guidance import Guidance
from .head import Towers, logit, output_conv
from .losses import bounded_iou_loss
from .sampler import Sampler, count_per_image, sample_size

MAX_LOG_SCALE = math.log(1e6)
MIN_SIDE = 0.01  # pixels; anything thinner could round to an empty box
OUTSIDE_WEIGHT = 0.1
CELLS_PER_LOSS_UNIT = 200  # the location loss is divided by the number of cells over this


class LocationBranch(nn.Module):
    """Predicts whether a cell lies at the centre of an object of its level's size (section 3.1).

    Args:
        threshold: at inference, cells below this probability get no anchor.
        center_ratio: the middle share of a box's width and height that is positive.
        ignore_ratio: the middle share that is not negative, on its own level and the two beside it.
        min_pixels: divide the loss as if a padded image had at least this area. An object has as many centre cells in a
            small image as in a large one, so dividing by the true area makes training on small images diverge.
        detached: the loss trains this branch alone, and leaves the features to the detector's losses.
        at_positives: predict instead whether the detector's own assigner picks the cell. The loss is plain cross
            entropy, so ``threshold`` is a true chance of that. The ratios and ``min_pixels`` play no part.
    """

    output_layers = ("conv",)

    def __init__(
        self,
        *,
        channels: int = 256,
        threshold: float = 0.01,
        center_ratio: float = 0.2,
        ignore_ratio: float = 0.5,
        loss_weight: float = 1.0,
        min_pixels: int = 384 * 384,
        detached: bool = False,
        at_positives: bool = False,
    ) -> None:
        super().__init__()
        self.threshold, self.center_ratio, self.ignore_ratio = threshold, center_ratio, ignore_ratio
        self.loss_weight, self.min_pixels, self.detached = loss_weight, min_pixels, detached
        self.at_positives = at_positives
        self.conv = output_conv(channels, 1, 1, logit(0.01))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return flatten_levels([self.conv(level.detach() if self.detached else level) for level in maps])[..., 0].float()

    def loss(self, logits: Tensor, anchors: Anchors, gt: GroundTruth) -> LossTerm:
        targets, weights = self.targets(anchors, gt)
        total = (focal_loss(logits, targets) * weights).sum() * (self.loss_weight * CELLS_PER_LOSS_UNIT)
        cells = max(logits.shape[1], sum(self.min_pixels / level.stride**2 for level in anchors.levels))
        return LossTerm(total, total.new_full((), len(logits) * cells))

    def loss_at_positives(self, logits: Tensor, anchors: Anchors, gt: GroundTruth, matches: Tensor) -> LossTerm:
        positive = (matches >= 0).unflatten(1, (-1, anchors.per_cell)).any(2)
        counted = positive | (anchors.valid[:, :: anchors.per_cell] & ~anchors.crowded_cells(gt))
        losses = F.binary_cross_entropy_with_logits(logits, positive.to(logits.dtype), reduction="none")
        return LossTerm(self.loss_weight * (losses * counted).sum(), count_per_image(positive))

    def targets(self, anchors: Anchors, gt: GroundTruth) -> tuple[Tensor, Tensor]:
        """``(N, P)`` centre cells, and each cell's weight. A centre outranks any other object's ignore region."""
        finest_side = area(anchors.boxes[0, 0]).sqrt()
        own_level = (area(gt.boxes).sqrt().log2() - finest_side.log2() + 0.5).floor().clamp(0, len(anchors.levels) - 1)
        center, ignored = [], []
        for number, level in enumerate(anchors.levels):
            center.append(_paint_middles(gt.boxes, gt.valid & (own_level == number), self.center_ratio, level))
            beside = (own_level - number).abs() <= 1
            ignored.append(_paint_middles(gt.boxes, gt.valid & beside, self.ignore_ratio, level))
        targets, silent = torch.cat(center, 1), torch.cat(ignored, 1) | anchors.crowded_cells(gt)
        return targets, torch.where(targets, 1.0, torch.where(silent, 0.0, OUTSIDE_WEIGHT))


class ShapeBranch(nn.Module):
    """Predicts the width and height of each cell's one anchor (section 3.2).

    Args:
        assigner: matches cells to objects by vIoU: the best IoU of any trial shape at that cell. With None, and no
            ``sampler``, the branch learns from all the positives that the detector's own assigner picks.
        unit: the anchor's side is the base anchor's times ``exp(unit * prediction)``.
        trial_scales, trial_ratios: the trial shapes, relative to the base anchor.
        beta: of the smooth L1 around the bounded IoU loss.
        end_to_end: the detector's box loss also trains the shapes, through the anchors. The paper's does not.
    """

    output_layers = ("conv",)
    trials: Tensor

    def __init__(
        self,
        *,
        assigner: IoUAssigner | None,
        sampler: Sampler | None,
        channels: int = 256,
        unit: float = 1.0,
        base_scale: float = 8.0,
        trial_scales: Sequence[float] = (1.0, 2 ** (1 / 3), 2 ** (2 / 3)),
        trial_ratios: Sequence[float] = (0.5, 1.0, 2.0),
        beta: float = 0.2,
        loss_weight: float = 1.0,
        end_to_end: bool = False,
    ) -> None:
        super().__init__()
        self.assigner, self.sampler, self.unit, self.beta, self.loss_weight = assigner, sampler, unit, beta, loss_weight
        self.end_to_end = end_to_end
        self.conv = output_conv(channels, 2, 1)
        trials = anchor_shapes([base_scale * scale for scale in trial_scales], trial_ratios)
        self.register_buffer("trials", trials, persistent=False)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return flatten_levels([self.conv(level) for level in maps]).float()

    def decode(self, shapes: Tensor, anchors: Anchors) -> Tensor:
        scale = (self.unit * shapes).clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()
        return around(centers(anchors.boxes), (sizes(anchors.boxes) * scale).clamp(min=MIN_SIDE))

    def loss(self, shapes: Tensor, anchors: Anchors, gt: GroundTruth, matches: Tensor) -> LossTerm:
        """``matches`` are the detector's own."""
        if self.assigner is not None:
            matches = self.targets(anchors, gt)
        if self.sampler is not None:
            index, matches = self.sampler(matches)
            shapes, anchors = take(shapes, index), anchors.take(index)
        losses = bounded_iou_loss(self.decode(shapes, anchors), take(gt.boxes, matches.clamp(min=0)), self.beta)
        count = count_per_image(matches >= 0) if self.sampler is None else sample_size(matches)
        return LossTerm(self.loss_weight * (losses * (matches >= 0)).sum(), count)

    def targets(self, anchors: Anchors, gt: GroundTruth) -> Tensor:
        """``(N, P)`` matches of cells to objects."""
        assert self.assigner is not None
        trials = [self._trial_sides(level) for level in anchors.levels]

        def viou(boxes: Tensor) -> Tensor:
            sides = boxes[:, :, None, None, None].unbind(-1)
            return torch.cat([iou_of_sides(level, sides).amax(2).flatten(2) for level in trials], 2)

        return self.assigner.match(viou, anchors.valid, gt)

    def _trial_sides(self, level: Level) -> list[Tensor]:
        """x1, y1, x2, y2 of the T trial shapes at every cell: x is ``(T, 1, W)`` and y is ``(T, H, 1)``."""
        x = (torch.arange(level.width, device=self.trials.device) + level.offset) * level.stride
        y = (torch.arange(level.height, device=self.trials.device)[:, None] + level.offset) * level.stride
        left, top, right, bottom = (self.trials * level.stride)[:, None, None].unbind(-1)
        return [x + left, y + top, x + right, y + bottom]


class GuidedAnchoring(nn.Module):
    """Replaces fixed anchors by predicted ones. Leaving out either branch gives the paper's ablations."""

    def __init__(self, *, location: LocationBranch | None, shape: ShapeBranch | None) -> None:
        super().__init__()
        self.location, self.shape = location, shape

    def forward(self, towers: Towers, anchors: Anchors) -> Guidance:
        location, shapes, kept = None, None, anchors.valid[:, :: anchors.per_cell]
        if self.location is not None:
            location = self.location(towers.cls)
            kept = kept & (location.sigmoid() >= self.location.threshold)
        if self.shape is not None:
            shapes = self.shape(towers.box)
            anchors = anchors._replace(
                boxes=self.shape.decode(shapes if self.shape.end_to_end else shapes.detach(), anchors)
            )
        return Guidance(anchors, location, shapes, kept)

    def losses(
        self, guidance: Guidance, base_anchors: Anchors, gt: GroundTruth, matches: Tensor
    ) -> dict[str, LossTerm]:
        terms = {}
        if self.location is not None and guidance.location is not None:
            if self.location.at_positives:
                terms["loss_location"] = self.location.loss_at_positives(guidance.location, base_anchors, gt, matches)
            else:
                terms["loss_location"] = self.location.loss(guidance.location, base_anchors, gt)
        if self.shape is not None and guidance.shapes is not None:
            terms["loss_shape"] = self.shape.loss(guidance.shapes, base_anchors, gt, matches)
        return terms


def _paint_middles(boxes: Tensor, chosen: Tensor, ratio: float, level: Level) -> Tensor:
    """The cells under the middle ``ratio`` of each chosen box; always at least one, even at the edge of the map."""
    margin, boxes = (1 - ratio) / 2, boxes / level.stride
    x1, y1, x2, y2 = ((1 - margin) * boxes + margin * boxes.roll(2, -1) - level.offset).round().clamp(min=0).unbind(-1)
    rectangles = torch.stack([x1.clamp(max=level.width - 1), y1.clamp(max=level.height - 1), x2, y2], -1)
    return paint(rectangles, chosen, level.height, level.width)
