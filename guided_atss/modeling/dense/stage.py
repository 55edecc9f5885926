"""Dense prediction over a pyramid: all of a one-stage detector after its backbone, and all of an RPN."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.boxes import sizes
from ...ops.pyramid import level_shapes
from ..anchors import AnchorGenerator, Anchors
from ..assigners import Assigner
from ..assigners.common import positives_per_object
from ..structures import BACKGROUND, IGNORED, Detections, GroundTruth, LossTerm
from .coders import Coder
from .criterion import Criterion
from .guided_anchoring import Guidance, GuidedAnchoring
from .head import DenseHead, Towers
from .sampler import Sampler
from .selector import Selector


class DenseOutput(NamedTuple):
    features: dict[str, Tensor]  # for a second stage
    terms: dict[str, LossTerm]  # names that start with "loss" are losses, and the rest statistics
    detections: Detections | None = None
    guidance: Guidance | None = None


class DenseStage(nn.Module):
    """Composes the parts. Only padded tensors of fixed shape flow here, and training reads none of them on the host.

    Args:
        in_features: the backbone's maps, one for each of the anchor generator's strides.
        sampler: train on a random sample of the anchors, rather than on all.
        guide: predict the anchors, rather than use the generator's as they are.
        assign_base_anchors: choose positives among the generator's anchors, though boxes start from the guided ones.
    """

    def __init__(
        self,
        *,
        in_features: Sequence[str],
        anchor_generator: AnchorGenerator,
        head: DenseHead,
        assigner: Assigner,
        coder: Coder,
        criterion: Criterion,
        selector: Selector,
        sampler: Sampler | None = None,
        guide: GuidedAnchoring | None = None,
        assign_base_anchors: bool = False,
        **others: Any,
    ) -> None:
        super().__init__(**others)
        shaped = guide is not None and guide.shape is not None
        if len(in_features) != len(anchor_generator.strides):
            raise ValueError(f"in_features {list(in_features)} do not pair with strides {anchor_generator.strides}")
        if shaped and anchor_generator.per_cell != 1:
            raise ValueError(f"a shape branch needs one base anchor per cell, not {anchor_generator.per_cell}")
        if head.cls_adaption is not None and not shaped:
            raise ValueError("feature adaption needs a guide with a shape branch; set the head's adaption to false")
        self.in_features, self.anchor_generator = list(in_features), anchor_generator
        self.head, self.guide = head, guide
        self.assigner, self.sampler, self.coder = assigner, sampler, coder
        self.criterion, self.selector, self.assign_base_anchors = criterion, selector, assign_base_anchors

    def predict(
        self, features: dict[str, Tensor], image_sizes: Tensor, gt: GroundTruth | None, selector: Selector | None
    ) -> DenseOutput:
        """Losses if there is ``gt``, and detections if there is a ``selector``."""
        maps = [features[name] for name in self.in_features]
        anchors = base_anchors = self.anchor_generator(level_shapes(maps), image_sizes)
        towers = self.head.towers(maps)
        terms, detections, guidance, shapes, kept = {}, None, None, None, None

        if self.guide is not None:
            guidance = self.guide(towers, base_anchors)
            anchors, shapes = guidance.anchors, guidance.shapes
            if self.head.cls_adaption is not None and self.head.cls_adaption.aligned:
                shapes = sizes(anchors.boxes) / anchors.strides[..., None]
            if gt is None:  # the location filter applies at inference only
                kept = guidance.kept
                anchors = anchors._replace(valid=anchors.spread(kept))

        if gt is not None:
            with torch.no_grad():
                matches = self.assigner(base_anchors if self.assign_base_anchors else anchors, gt)
            if self.guide is not None and guidance is not None:
                terms = self.guide.losses(guidance, base_anchors, gt, matches)
            terms |= self._losses(towers, shapes, anchors, gt, matches)
        if selector is not None:
            with torch.no_grad():
                detections = selector(self.head(towers, shapes, kept), anchors, self.coder, image_sizes)
        return DenseOutput(features, terms, detections, guidance if gt is None else None)

    def _losses(
        self, towers: Towers, shapes: Tensor | None, anchors: Anchors, gt: GroundTruth, matches: Tensor
    ) -> dict[str, LossTerm]:
        matches = matches.masked_fill((matches == BACKGROUND) & anchors.spread(anchors.crowded_cells(gt)), IGNORED)
        unmatched = LossTerm((gt.valid & (positives_per_object(matches, gt) == 0)).sum(), gt.valid.sum())
        if self.sampler is None:
            predictions = self.head(towers, shapes)
        else:
            index, matches = self.sampler(matches)
            predictions, anchors = self.head.at(towers, shapes, index), anchors.take(index)
        return {**self.criterion(predictions, anchors, matches, gt, self.coder), "unmatched_objects": unmatched}
