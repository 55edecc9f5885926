"""The R-CNN meta-architecture, with the weights' names and the RoI heads of Detectron2's ``GeneralizedRCNN``."""

from typing import Any

from detectron2.modeling import ROIHeads
from detectron2.structures import Boxes, Instances, pairwise_ioa, pairwise_iou
from torch import Tensor

from ..dense.stage import DenseOutput
from .base import Batch, DetectorBase, Inputs, image_sizes
from .rpn import DenseRPN, as_proposals


class TwoStageDetector(DetectorBase):
    """Faster R-CNN; with no ``roi_heads``, an RPN alone; with no ``proposal_generator``, Fast R-CNN.

    Unlike ``GeneralizedRCNN`` it keeps boxes in float32 under mixed precision, gives an image the same detections in
    any batch, and runs its first stage in fixed shapes. It also takes the arguments of ``DetectorBase``.
    """

    def __init__(self, *, proposal_generator: DenseRPN | None, roi_heads: ROIHeads | None, **base: Any) -> None:
        super().__init__(**base)
        self.proposal_generator, self.roi_heads = proposal_generator, roi_heads
        if proposal_generator is not None:
            proposal_generator.fit_to(self.backbone.output_shape(), self.size_divisibility)

    def dense(self, batch: Batch) -> DenseOutput:
        features = self.features(batch)
        if self.proposal_generator is None:
            output = DenseOutput(features, {})
        else:
            output = self.proposal_generator.propose(features, batch.image_sizes, batch.gt)
        # Detectron2's pooler rounds boxes to the precision of the maps: by up to 4 pixels in bfloat16.
        pooled = [] if self.roi_heads is None else self.roi_heads.in_features
        return output._replace(features={name: features[name].float() for name in pooled})

    def postprocess(self, output: DenseOutput, inputs: Inputs) -> tuple[list[Instances], dict[str, Tensor]]:
        if self.proposal_generator is None:
            proposals = [item["proposals"].to(self.device) for item in inputs]
        else:
            proposals = as_proposals(output.detections, image_sizes(inputs))
        if self.roi_heads is None:
            return proposals, {}
        if not self.training:
            return self.roi_heads(None, output.features, proposals, None)
        targets = [item["instances"].to(self.device) for item in inputs]
        proposals = list(map(outside_crowds, proposals, targets, (item.get("crowd_boxes") for item in inputs)))
        return self.roi_heads(None, output.features, proposals, targets)


def outside_crowds(proposals: Instances, objects: Instances, crowds: Tensor | None) -> Instances:
    """Without the proposals that COCO's scoring would ignore: half inside a crowd, and on no labelled object."""
    if crowds is None or not len(crowds):
        return proposals
    boxes = proposals.proposal_boxes
    crowded = (pairwise_ioa(Boxes(crowds.to(boxes.device)), boxes) >= 0.5).any(0)
    return proposals[~crowded | (pairwise_iou(objects.gt_boxes, boxes) >= 0.5).any(0)]
