"""Detectron2's second stage, without its cost on a CPU or its waits on a GPU."""

import math
from typing import Any

import torch
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.modeling.roi_heads import FastRCNNOutputLayers, StandardROIHeads
from detectron2.structures import Boxes
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.boxes import area, iou, nonempty
from ...ops.kernels import exporting
from ...ops.pyramid import flatten_levels, level_shapes, take
from ...ops.roi_align import roi_align
from ..anchors import Anchors
from ..assigners.max_iou import IoUAssigner
from ..dense.coders import BoxCoder
from ..dense.sampler import Sampler
from ..structures import IGNORED, Detections, GroundTruth, LossTerm

OFF_THE_MAP = -1e4  # pixels; a box there pools to zeros, and reads nothing


class Pooler(ROIPooler):
    """Gives the same results; torchvision's CPU kernel would take half of a Faster R-CNN step."""

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        if exporting() or torch.jit.is_tracing() or not any(map(len, box_lists)):
            return super().forward(x, box_lists)
        images = [boxes.tensor.new_full((len(boxes),), image) for image, boxes in enumerate(box_lists)]
        return self.pool(x, torch.cat([boxes.tensor for boxes in box_lists]), torch.cat(images))

    def pool(self, maps: list[Tensor], boxes: Tensor, images: Tensor) -> Tensor:
        """``(S, 4)`` boxes of the ``(S,)`` numbered images to ``(S, C, h, w)``, with no wait for a GPU."""
        rule = self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        levels = assign_boxes_to_levels([Boxes(boxes)], *rule)
        first = self.level_poolers[0]
        if boxes.is_cpu and getattr(first, "aligned", False) and first.sampling_ratio == 0:
            cells, shapes = flatten_levels(maps), torch.tensor(level_shapes(maps))
            starts = (shapes.prod(1).cumsum(0) - shapes.prod(1))[levels] + images.long() * cells.shape[1]
            scales = torch.tensor([pooler.spatial_scale for pooler in self.level_poolers])[levels, None]
            places = torch.cat([starts[:, None], shapes[levels]], 1)
            return roi_align(cells.flatten(0, 1), boxes * scales, places, self.output_size)

        pooled: Any = 0
        for level, (align, features) in enumerate(zip(self.level_poolers, maps, strict=True)):
            own = boxes.where(levels[:, None] == level, OFF_THE_MAP)
            pooled = pooled + align(features, torch.cat([images[:, None].to(own.dtype), own], 1))
        return pooled


class BoxPredictor(FastRCNNOutputLayers):
    """Detectron2's last R-CNN layers, in float32 under mixed precision, so that scores and losses are too."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class BatchedROIHeads(StandardROIHeads):
    """Detectron2's, with the same arguments and weights. Under ``TwoStageDetector`` it trains on padded batches.

    That needs Faster R-CNN's box branch alone. With masks, keypoints or other parts, Detectron2's own code runs.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        matcher = self.proposal_matcher
        self.sampler = Sampler(size=self.batch_size_per_image, positive_fraction=self.positive_fraction)
        self.assigner = IoUAssigner(
            positive=matcher.thresholds[-2],
            negative=matcher.thresholds[1],
            floor=0 if matcher.allow_low_quality_matches else math.inf,
            reassign=False,
        )

    @property
    def trains_padded(self) -> bool:
        return (
            not (self.mask_on or self.keypoint_on)
            and list(self.proposal_matcher.labels) in ([0, 1], [0, -1, 1])
            and type(self.box_pooler) is Pooler
            and type(self.box_predictor) is BoxPredictor
            and self.box_predictor.box_reg_loss_type == "smooth_l1"
            and not any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in self.box_head.modules())
        )

    def losses(self, features: dict[str, Tensor], proposals: Detections, gt: GroundTruth) -> dict[str, LossTerm]:
        """Detectron2's losses and statistics, under its names."""
        boxes, matches = self._sample(proposals, gt)  # (N, S, 4), (N, S)
        positive, sampled, objects = matches >= 0, matches != IGNORED, matches.clamp(min=0)
        classes = torch.where(positive, take(gt.classes, objects), self.num_classes)
        images = torch.arange(len(boxes), device=boxes.device)[:, None].expand_as(matches)
        maps, predictor = [features[name] for name in self.box_in_features], self.box_predictor
        pooled = self.box_pooler.pool(maps, boxes.flatten(0, 1), images.flatten())
        logits, deltas = (output.unflatten(0, matches.shape) for output in predictor(self.box_head(pooled)))

        deltas = deltas.unflatten(2, (-1, 4))  # for each class, or one for all
        own_class = classes.clamp(max=deltas.shape[2] - 1)[..., None, None].expand(-1, -1, 1, 4)
        coder = BoxCoder(stds=[1 / weight for weight in predictor.box2box_transform.weights])
        targets = coder.encode(take(gt.boxes, objects), Anchors(boxes, torch.ones_like(objects), sampled, (), 1))
        targets = targets.where(positive[..., None], 0)  # a padded box has no logarithm
        box_losses = F.smooth_l1_loss(
            deltas.gather(2, own_class)[:, :, 0], targets, beta=predictor.smooth_l1_beta, reduction="none"
        )
        class_losses = F.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none").view_as(classes)
        totals = {"loss_cls": (class_losses * sampled).sum(), "loss_box_reg": (box_losses.sum(-1) * positive).sum()}

        count, positives, guesses = sampled.sum(), positive.sum(), logits.argmax(-1)
        batch_size = count.new_full((), len(boxes))
        return {
            **{name: LossTerm(total * predictor.loss_weight.get(name, 1.0), count) for name, total in totals.items()},
            "roi_head/num_fg_samples": LossTerm(positives, batch_size),
            "roi_head/num_bg_samples": LossTerm(count - positives, batch_size),
            "fast_rcnn/cls_accuracy": LossTerm((sampled & (guesses == classes)).sum(), count),
            "fast_rcnn/fg_cls_accuracy": LossTerm((positive & (guesses == classes)).sum(), positives),
            "fast_rcnn/false_negative": LossTerm((positive & (guesses == self.num_classes)).sum(), positives),
        }

    def _sample(self, proposals: Detections, gt: GroundTruth) -> tuple[Tensor, Tensor]:
        objects, crowds = gt.boxes * gt.valid[..., None], gt.boxes * gt.crowd[..., None]
        boxes, valid = proposals.boxes, proposals.valid & outside_crowds(proposals.boxes, objects, crowds)
        if self.proposal_append_gt:
            boxes, valid = torch.cat([boxes, objects], 1), torch.cat([valid, gt.valid], 1)
        matches = self.assigner.match(lambda some: iou(some[:, :, None], boxes[:, None]), valid, gt)
        index, matches = self.sampler(matches)
        return take(boxes, index).where((matches != IGNORED)[..., None], 0), matches


def outside_crowds(boxes: Tensor, objects: Tensor, crowds: Tensor) -> Tensor:
    """False for those of the ``(..., D, 4)`` boxes that COCO's scoring ignores: half in a crowd, and on no object."""
    boxes, objects, crowds = boxes[..., None, :], objects[..., None, :, :], crowds[..., None, :, :]
    common = torch.cat([boxes[..., :2].maximum(crowds[..., :2]), boxes[..., 2:].minimum(crowds[..., 2:])], -1)
    crowded = (nonempty(common) & (area(common) >= area(boxes) / 2)).any(-1)
    return ~crowded | (iou(boxes, objects) >= 0.5).any(-1)
