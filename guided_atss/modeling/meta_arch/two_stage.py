"""The R-CNN meta-architecture, with the weights' names and the RoI heads of Detectron2's ``GeneralizedRCNN``."""

from typing import Any

import torch
from detectron2.modeling import ROIHeads
from detectron2.structures import Instances
from torch import Tensor

from ..dense.stage import DenseOutput
from ..structures import LossTerm
from .base import Batch, DetectorBase, Inputs, image_sizes
from .roi_heads import BatchedROIHeads, outside_crowds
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
        output = output._replace(features={name: features[name].float() for name in pooled})
        if batch.gt is not None and output.detections is not None and self._trains_padded:
            assert self.roi_heads is not None
            return DenseOutput({}, output.terms | self.roi_heads.losses(output.features, output.detections, batch.gt))
        return output

    def postprocess(self, output: DenseOutput, inputs: Inputs) -> tuple[list[Instances], dict[str, LossTerm]]:
        if self.proposal_generator is None:
            proposals = [item["proposals"].to(self.device) for item in inputs]
        else:
            proposals = as_proposals(output.detections, image_sizes(inputs))
        if not output.features:  # there is no second stage, or it has already run
            return proposals, {}
        assert self.roi_heads is not None
        if not self.training:
            return self.roi_heads(None, output.features, proposals, None)
        targets = [item["instances"].to(self.device) for item in inputs]
        proposals = list(map(_without_crowded, proposals, targets, (item.get("crowd_boxes") for item in inputs)))
        sampled, losses = self.roi_heads(None, output.features, proposals, targets)
        return sampled, _as_terms(losses, sampled, self.roi_heads.num_classes)

    @property
    def _trains_padded(self) -> bool:
        return type(self.roi_heads) is BatchedROIHeads and self.roi_heads.trains_padded


def _without_crowded(proposals: Instances, objects: Instances, crowds: Tensor | None) -> Instances:
    if crowds is None or not len(crowds):
        return proposals
    boxes = proposals.proposal_boxes.tensor
    return proposals[outside_crowds(boxes, objects.gt_boxes.tensor, crowds.to(boxes.device))]


def _as_terms(losses: dict[str, Tensor], sampled: list[Instances], num_classes: int) -> dict[str, LossTerm]:
    """Detectron2's losses are means: of masks over the sampled positives, and otherwise over the whole sample."""
    terms = {}
    for name, loss in losses.items():
        count = loss.new_full((), max(1, sum(map(len, sampled))))
        if name == "loss_mask" and sampled and sampled[0].has("gt_classes"):
            count = (torch.cat([image.gt_classes for image in sampled]) < num_classes).sum()
        terms[name if name.startswith("loss") else f"loss_{name}"] = LossTerm(loss * count, count)  # not a statistic
    return terms
