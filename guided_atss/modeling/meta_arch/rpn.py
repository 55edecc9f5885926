"""The dense stage as a proposal generator: plain, guided or with any assigner."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from ..dense.criterion import divide_terms
from ..dense.selector import Selector
from ..dense.stage import DenseOutput, DenseStage
from ..structures import Detections, GroundTruth
from .base import split_statistics


class DenseRPN(DenseStage):
    """A dense stage with one class, which can replace the RPN of any of Detectron2's R-CNNs.

    Args:
        train_selector: picks the proposals that a second stage trains on; None where there is no second stage.
    """

    def __init__(self, *, train_selector: Selector | None, **parts: Any) -> None:
        super().__init__(**parts)
        if self.head.num_classes != 1:
            raise ValueError(f"an RPN's head has one class, not {self.head.num_classes}")
        if self.refiner is not None:
            raise ValueError("an RPN takes no refiner, since the RoI heads refine its boxes")
        self.train_selector = train_selector

    def propose(self, features: dict[str, Tensor], image_sizes: Tensor, gt: GroundTruth | None) -> DenseOutput:
        prepared = self.prepare(features, image_sizes)
        if gt is None:
            return DenseOutput(features, {}, self.detect(prepared, self.selector), prepared.guidance)
        terms = self.losses(prepared, gt._replace(classes=torch.zeros_like(gt.classes)))
        terms = {name.replace("loss", "loss_rpn"): term for name, term in terms.items()}
        if self.train_selector is None:
            return DenseOutput(features, terms)
        return DenseOutput(features, terms, self.detect(prepared, self.train_selector, filtered=False))

    def forward(
        self, images: ImageList, features: dict[str, Tensor], gt_instances: Sequence[Instances] | None = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        height = images.tensor.shape[2]  # Detectron2's R-CNNs show their backbone only through its maps
        for name, stride in zip(self.in_features, self.anchor_generator.strides, strict=True):
            if abs(features[name].shape[2] - height / stride) >= 1:
                raise ValueError(f"anchor_generator.strides has {stride} for {name}, which is not that map's stride")
        gt = GroundTruth.pad(gt_instances) if self.training and gt_instances is not None else None
        output = self.propose(features, torch.tensor(images.image_sizes, device=images.device), gt)
        return as_proposals(output.detections, images.image_sizes), split_statistics(divide_terms(output.terms))[0]


def as_proposals(detections: Detections | None, image_sizes: Sequence[tuple[int, int]]) -> list[Instances]:
    if detections is None:
        return []
    return [
        Instances(size, proposal_boxes=Boxes(image.boxes), objectness_logits=image.logits)
        for size, image in zip(image_sizes, detections.unpad(), strict=True)
    ]
