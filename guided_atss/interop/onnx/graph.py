"""A detector as a function from one tensor to four, which is what an exporter can trace."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.modeling.roi_heads import CascadeROIHeads, FastRCNNOutputLayers, StandardROIHeads
from detectron2.structures import Boxes
from torch import Tensor, nn
from torch.nn import functional as F

from ...modeling import OneStageDetector, TwoStageDetector, ViT
from ...modeling.roles import layer_prefixes
from ...modeling.structures import Detections
from ...modeling.thresholds import KNOWN_HEADS, can_apply_early, early_threshold, final_selector, place_of_threshold
from ...ops.boxes import clip, nonempty
from ...ops.nms import DROPPED, nms
from ...ops.pyramid import take
from ...runtime.acceleration import fuse_for_inference
from ...utils.errors import UserError


class TensorDetector(nn.Module):
    """Takes ``(N, H, W, 3)`` RGB bytes, and gives ``OUTPUTS``: best first, then zeros.

    Two limits are inputs too, so that a file can be verified without them: the model's own ``threshold`` on class
    probabilities, and ``min_score`` on the final scores, which centerness makes lower. With a ``fixed_size``,
    no shape depends on the pixels, so nothing is sparse. The model can no longer train.
    """

    def __init__(self, model: nn.Module, min_score: float = 0.0, fixed_size: Sequence[int] | None = None) -> None:
        super().__init__()
        self.min_score, self.fixed_size = min_score, tuple(fixed_size or ())
        if not isinstance(model, OneStageDetector | TwoStageDetector):
            raise UserError(
                f"A {type(model).__name__} cannot be exported. Train a OneStageDetector or TwoStageDetector."
            )
        self.model = model
        if self.first_stage is None:
            raise UserError("Fast R-CNN cannot be exported, since it needs proposals. Export a Faster R-CNN.")
        if self.heads is not None and type(self.heads) not in KNOWN_HEADS:
            raise UserError(f"{type(self.heads).__name__} cannot be exported. Use StandardROIHeads or CascadeROIHeads.")
        self.first_stage.selector.fixed_shapes = bool(fixed_size)
        fuse_for_inference(self.eval(), torch.float32)

    @property
    def first_stage(self) -> Any:
        """Not a second attribute, under whose name the file would store the weights."""
        return getattr(self.model, "proposal_generator", self.model)

    @property
    def heads(self) -> Any:
        return getattr(self.model, "roi_heads", None)

    @property
    def threshold(self) -> float:
        """The score that the model's last stage asks of a detection."""
        return getattr(*place_of_threshold(self.model))

    @property
    def early_threshold(self) -> float:
        """``threshold``, raised as far as changes nothing that reaches ``min_score``."""
        return early_threshold(self.threshold, self.min_score) if can_apply_early(self.model) else self.threshold

    @property
    def output_layers(self) -> list[str]:
        """How the names of the weights start in the layers that give scores, boxes or offsets."""
        roles = "output_layers", "added_layers"
        return [f"model.{prefix}" for role in roles for prefix in layer_prefixes(self.model, role)]

    @property
    def has_vit(self) -> bool:
        return any(isinstance(part, ViT) for part in self.model.modules())

    @property
    def padding(self) -> list[int]:
        """The RGB bytes nearest to what the model pads an image with."""
        mean = self.model.pixel_mean.flatten().round().clamp(0, 255).int().tolist()
        return mean[::-1] if self.model.input_format == "BGR" else mean

    @contextmanager
    def asking(self, threshold: float | Tensor, min_score: Tensor | None = None) -> Iterator[None]:
        """For a while, the model asks this score instead, and may leave out results below ``min_score``."""
        before, selector = self.threshold, None if self.fixed_size else final_selector(self.model)
        setattr(*place_of_threshold(self.model), threshold)
        if selector:
            selector.min_score = min_score
        try:
            yield
        finally:
            setattr(*place_of_threshold(self.model), before)
            if selector:
                selector.min_score = None

    def forward(self, images: Tensor, threshold: Tensor, min_score: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        count, height, width, _ = images.shape
        sizes = torch.stack([torch.full((count,), side, dtype=torch.int64) for side in (height, width)], 1)
        features = self.model.maps_of(self._normalized(images))
        with self.asking(threshold, min_score):
            found = self._first_detections(features, sizes)
            boxes, scores, classes, _, valid = found
            if self.heads is not None:
                boxes, scores, classes, valid = _second_stage(self.heads, features, found, sizes, bool(self.fixed_size))
        valid = valid & (scores >= min_score)
        boxes, scores = torch.where(valid[..., None], boxes, 0.0), torch.where(valid, scores, 0.0)
        return boxes, scores, classes * valid, valid.sum(1)

    def _normalized(self, images: Tensor) -> Tensor:
        """What ``DetectorBase.features`` gives its backbone. Runtimes work faster on rows than on pixels."""
        model, (_, height, width, _) = self.model, images.shape
        pixels = images.float().flip(3) if model.input_format == "BGR" else images.float()
        mean, scale = (values.flatten().repeat(width) for values in (model.pixel_mean, 1 / model.pixel_std))
        rows = (pixels.flatten(2) - mean) * scale
        multiple = model.size_divisibility
        below, right = ((side + multiple - 1) // multiple * multiple - side for side in (height, width))
        return F.pad(rows, (0, 3 * right, 0, below)).unflatten(2, (width + right, 3)).permute(0, 3, 1, 2)

    def _first_detections(self, features: dict[str, Tensor], sizes: Tensor) -> Detections:
        stage = self.first_stage
        prepared = stage.prepare(features, sizes)
        if self.fixed_size and prepared.guidance is not None:  # every cell is adapted, and filtered afterwards
            anchors = prepared.anchors._replace(valid=prepared.anchors.spread(prepared.guidance.kept))
            return stage.detect(prepared._replace(anchors=anchors), stage.selector, filtered=False)
        return stage.detect(prepared, stage.selector)


def _stages(heads: StandardROIHeads) -> list[tuple[nn.Module, FastRCNNOutputLayers]]:
    if isinstance(heads, CascadeROIHeads):
        return list(zip(heads.box_head, heads.box_predictor, strict=True))
    return [(heads.box_head, heads.box_predictor)]


def _second_stage(
    heads: StandardROIHeads, features: dict[str, Tensor], proposals: Detections, sizes: Tensor, fixed: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The layers and the box transform of Detectron2's RoI heads, on a padded batch.

    Their own ``forward`` loops over images in Python, which would fix the batch size in the file.
    """
    maps, (count, slots) = [features[name] for name in heads.box_in_features], proposals.valid.shape
    boxes, probabilities = proposals.boxes, []
    for head, predictor in _stages(heads):
        logits, deltas = predictor(head(_pool(heads.box_pooler, maps, boxes, fixed)))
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


def _pool(pooler: ROIPooler, maps: list[Tensor], boxes: Tensor, fixed: bool) -> Tensor:
    """``(N, D, 4)`` boxes to ``(N * D, C, h, w)`` features, each from the level that the pooler assigns."""
    images = torch.arange(boxes.shape[0], dtype=boxes.dtype)[:, None, None].expand(-1, boxes.shape[1], 1)
    rois = torch.cat([images, boxes], -1).flatten(0, 1)
    rule = pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level
    levels = assign_boxes_to_levels([Boxes(rois[:, 1:])], *rule)
    pooled = rois.new_zeros(rois.shape[0], maps[0].shape[1], *pooler.output_size)
    for level, (align, features) in enumerate(zip(pooler.level_poolers, maps, strict=True)):
        if fixed:  # the other levels' boxes shrink to a point, which costs little
            own = (levels == level)[:, None]
            pooled = torch.where(own[..., None, None], align(features, rois * own), pooled)
        else:
            chosen = (levels == level).nonzero()[:, 0]
            pooled[chosen] = align(features, rois[chosen])
    return pooled
