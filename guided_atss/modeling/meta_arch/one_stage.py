"""The one-stage meta-architecture. ATSS, FCOS, RetinaNet and their guided forms differ only in its arguments."""

from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ...ops.pyramid import level_shapes
from ..dense.head import DenseHead
from ..dense.refiner import DETAIL
from ..dense.selector import Selector
from ..dense.stage import DenseOutput, DenseStage
from ..structures import LossTerm
from .base import Batch, DetectorBase, Inputs, image_sizes


class OneStageDetector(DenseStage, DetectorBase):
    """A backbone and a dense stage; takes the arguments of ``DetectorBase`` and of ``DenseStage``."""

    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        self.fit_to(self.backbone.output_shape(), self.size_divisibility)

    def maps_of(self, images: Tensor) -> dict[str, Tensor]:
        maps = super().maps_of(images)
        return maps if self.refiner is None else maps | {DETAIL: self.refiner.stem(images)}

    def dense(self, batch: Batch) -> DenseOutput:
        if batch.gt is None and batch.images.is_cpu and self._can_skip_box_towers:
            features = self.features(batch)
            maps = [features[name] for name in self.in_features]
            predictions = self.head.above(maps, self.selector.score_threshold)
            anchors = self.anchor_generator(level_shapes(maps), batch.image_sizes)
            return DenseOutput({}, {}, self.selector(predictions, anchors, self.coder, batch.image_sizes))
        prepared = self.prepare(self.features(batch), batch.image_sizes)
        if batch.gt is not None:
            return DenseOutput({}, self.losses(prepared, batch.gt))
        return DenseOutput({}, {}, self.detect(prepared, self.selector), prepared.guidance)

    @property
    def _can_skip_box_towers(self) -> bool:
        """A guide or a refiner reads the box tower of every level, and a trace cannot look at the scores."""
        is_plain = type(self.head) is DenseHead and type(self.selector) is Selector
        is_plain = is_plain and self.guide is None and self.refiner is None
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        return is_plain and self.head.box_tower is not None and not (self.training or traced)

    def postprocess(self, output: DenseOutput, inputs: Inputs) -> tuple[list[Instances], dict[str, LossTerm]]:
        if output.detections is None:
            return [], {}
        found = output.detections.unpad()
        return [
            Instances(size, pred_boxes=Boxes(image.boxes), scores=image.scores, pred_classes=image.classes)
            for size, image in zip(image_sizes(inputs), found, strict=True)
        ], {}
