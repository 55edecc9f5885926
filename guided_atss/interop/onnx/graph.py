"""A detector as a function from one tensor to four, which is what an exporter can trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.modeling.roi_heads import CascadeROIHeads, FastRCNNOutputLayers, StandardROIHeads
from detectron2.structures import Boxes
from torch import Tensor, nn
from torch.nn import functional as F

from ...modeling import BatchedROIHeads, OneStageDetector, TwoStageDetector
from ...modeling.meta_arch.base import Batch
from ...modeling.structures import Detections
from ...ops.boxes import clip, nonempty
from ...ops.nms import DROPPED, nms
from ...ops.pyramid import take
from ...utils.errors import UserError


class TensorDetector(nn.Module):
    """Takes ``(N, H, W, 3)`` RGB bytes, and gives ``OUTPUTS``: best first, then zeros.

    Two limits are inputs too, so that a file can be verified without them: the model's own ``threshold`` on class
    probabilities, and ``min_score`` on the final scores, which centerness makes lower.
    """

    def __init__(self, model: nn.Module, min_score: float = 0.0) -> None:
        super().__init__()
        self.min_score = min_score
        if not isinstance(model, OneStageDetector | TwoStageDetector):
            raise UserError(
                f"A {type(model).__name__} cannot be exported. Train a OneStageDetector or TwoStageDetector."
            )
        self.model, self.heads = model, getattr(model, "roi_heads", None)
        first_stage: Any = getattr(model, "proposal_generator", model)
        if first_stage is None:
            raise UserError("Fast R-CNN cannot be exported, since it needs proposals. Export a Faster R-CNN.")
        if self.heads is not None and type(self.heads) not in (BatchedROIHeads, StandardROIHeads, CascadeROIHeads):
            raise UserError(f"{type(self.heads).__name__} cannot be exported. Use StandardROIHeads or CascadeROIHeads.")
        self.first_stage = first_stage
        self.eval()

    @property
    def threshold(self) -> float:
        """The score that the model's last stage asks of a detection."""
        return getattr(*self._place_of_threshold())

    @contextmanager
    def asking(self, threshold: float | Tensor) -> Iterator[None]:
        """For a while, the model asks this score instead."""
        before = self.threshold
        setattr(*self._place_of_threshold(), threshold)
        try:
            yield
        finally:
            setattr(*self._place_of_threshold(), before)

    def _place_of_threshold(self) -> tuple[object, str]:
        if self.heads is None:
            return self.first_stage.selector, "score_threshold"
        return _stages(self.heads)[-1][1], "test_score_thresh"

    def forward(self, images: Tensor, threshold: Tensor, min_score: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        count, height, width, _ = images.shape
        sizes = torch.stack([torch.full((count,), side, dtype=torch.int64) for side in (height, width)], 1)
        multiple = self.model.size_divisibility
        below, right = ((side + multiple - 1) // multiple * multiple - side for side in (height, width))
        pixels = images.permute(0, 3, 1, 2).float()
        pixels = F.pad(pixels.flip(1) if self.model.input_format == "BGR" else pixels, (0, right, 0, below))
        features = self.model.features(Batch(pixels, sizes))
        with self.asking(threshold):
            found = self.first_stage.detect(self.first_stage.prepare(features, sizes), self.first_stage.selector)
            boxes, scores, classes, _, valid = found
            if self.heads is not None:
                boxes, scores, classes, valid = _second_stage(self.heads, features, found, sizes)
        valid = valid & (scores >= min_score)
        boxes, scores = torch.where(valid[..., None], boxes, 0.0), torch.where(valid, scores, 0.0)
        return boxes, scores, classes * valid, valid.sum(1)


def _stages(heads: StandardROIHeads) -> list[tuple[nn.Module, FastRCNNOutputLayers]]:
    if isinstance(heads, CascadeROIHeads):
        return list(zip(heads.box_head, heads.box_predictor, strict=True))
    return [(heads.box_head, heads.box_predictor)]


def _second_stage(
    heads: StandardROIHeads, features: dict[str, Tensor], proposals: Detections, sizes: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The layers and the box transform of Detectron2's RoI heads, on a padded batch.

    Their own ``forward`` loops over images in Python, which would fix the batch size in the file.
    """
    maps, (count, slots) = [features[name] for name in heads.box_in_features], proposals.valid.shape
    boxes, probabilities = proposals.boxes, []
    for head, predictor in _stages(heads):
        logits, deltas = predictor(head(_pool(heads.box_pooler, maps, boxes)))
        probabilities.append(logits.softmax(-1)[:, :-1].unflatten(0, (count, slots)))
        boxes = clip(predictor.box2box_transform.apply_deltas(deltas, boxes.flatten(0, 1)).view(count, -1, 4), sizes)

    classes = probabilities[0].shape[-1]
    boxes = boxes.unflatten(1, (slots, -1)).expand(-1, -1, classes, -1).flatten(1, 2)  # a box may serve all classes
    scores = torch.stack(probabilities).mean(0)
    live = (scores > predictor.test_score_thresh) & proposals.valid[..., None]
    scores = torch.where(live, scores, DROPPED).flatten(1)
    groups = torch.arange(classes).repeat(slots).expand_as(scores)
    limit = predictor.test_topk_per_image if predictor.test_topk_per_image >= 0 else slots * classes
    kept = nms(boxes, scores, groups, predictor.test_nms_thresh, limit)

    # Detectron2 drops empty boxes only after it has counted them against the limit.
    valid = (kept >= 0) & nonempty(take(boxes, kept.clamp(min=0)))
    order = (valid * limit - torch.arange(limit)).topk(limit).indices
    kept = take(kept, order).clamp(min=0)
    return take(boxes, kept), take(scores, kept), kept % classes, take(valid, order)


def _pool(pooler: ROIPooler, maps: list[Tensor], boxes: Tensor) -> Tensor:
    """``(N, D, 4)`` boxes to ``(N * D, C, h, w)`` features, each from the level that the pooler assigns."""
    images = torch.arange(boxes.shape[0], dtype=boxes.dtype)[:, None, None].expand(-1, boxes.shape[1], 1)
    rois = torch.cat([images, boxes], -1).flatten(0, 1)
    rule = pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level
    levels = assign_boxes_to_levels([Boxes(rois[:, 1:])], *rule)
    pooled = rois.new_zeros(rois.shape[0], maps[0].shape[1], *pooler.output_size)
    for level, (align, features) in enumerate(zip(pooler.level_poolers, maps, strict=True)):
        chosen = (levels == level).nonzero()[:, 0]
        pooled[chosen] = align(features, rois[chosen])
    return pooled
