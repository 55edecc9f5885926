"""The one-stage meta-architecture. ATSS, FCOS, RetinaNet and their guided forms differ only in its arguments."""

from typing import Any

from detectron2.structures import Boxes, Instances

from ..dense.stage import DenseOutput, DenseStage
from ..structures import LossTerm
from .base import Batch, DetectorBase, Inputs, image_sizes


class OneStageDetector(DenseStage, DetectorBase):
    """A backbone and a dense stage; takes the arguments of ``DetectorBase`` and of ``DenseStage``."""

    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        self.fit_to(self.backbone.output_shape(), self.size_divisibility)

    def dense(self, batch: Batch) -> DenseOutput:
        prepared = self.prepare(self.features(batch), batch.image_sizes)
        if batch.gt is not None:
            return DenseOutput({}, self.losses(prepared, batch.gt))
        return DenseOutput({}, {}, self.detect(prepared, self.selector), prepared.guidance)

    def postprocess(self, output: DenseOutput, inputs: Inputs) -> tuple[list[Instances], dict[str, LossTerm]]:
        if output.detections is None:
            return [], {}
        found = output.detections.unpad()
        return [
            Instances(size, pred_boxes=Boxes(image.boxes), scores=image.scores, pred_classes=image.classes)
            for size, image in zip(image_sizes(inputs), found, strict=True)
        ], {}
