"""Dense prediction over a pyramid: all of a one-stage detector after its backbone, and all of an RPN."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...ops.pyramid import level_shapes, take
from ..anchors import AnchorGenerator, Anchors
from ..assigners import Assigner
from ..assigners.common import positives_per_object
from ..structures import BACKGROUND, IGNORED, Detections, GroundTruth, LossTerm, Predicted, Predictions
from .coders import Coder
from .criterion import Criterion
from .guidance import Guidance
from .guided_anchoring import GuidedAnchoring
from .head import DenseHead, Towers
from .refiner import DETAIL, BoxRefiner, Refinement
from .sampler import Sampler
from .selector import Selector

# How many of an image's positives train a refiner at most. ATSS picks about ten for an object.
REFINED_PER_SLOT = 32  # of the padded objects
MAX_REFINED = 1024


class DenseOutput(NamedTuple):
    features: dict[str, Tensor]  # for a second stage
    terms: dict[str, LossTerm]  # names that start with "loss" are losses, and the rest statistics
    detections: Detections | None = None
    guidance: Guidance | None = None


class Prepared(NamedTuple):
    """What training and detection both start from."""

    towers: Towers
    base_anchors: Anchors  # the generator's
    anchors: Anchors  # which boxes start from: the guided ones, where there is a guide
    guidance: Guidance | None
    image_sizes: Tensor
    detail: Tensor | None = None  # a refiner's fine map


class DenseStage(nn.Module):
    """Composes the parts. Only padded tensors of fixed shape flow here, and training reads none of them on the host.

    Args:
        in_features: the backbone's maps, one for each of the anchor generator's strides.
        sampler: train on a random sample of the anchors, rather than on all.
        guide: predict the anchors, rather than use the generator's as they are.
        assign_base_anchors: choose positives among the generator's anchors, though boxes start from the guided ones.
        refiner: correct each box in a second step.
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
        refiner: BoxRefiner | None = None,
        **others: Any,
    ) -> None:
        super().__init__(**others)
        shaped = guide is not None and guide.shape is not None
        if len(in_features) != len(anchor_generator.strides):
            raise ValueError(f"in_features {list(in_features)} do not pair with strides {anchor_generator.strides}")
        if shaped and anchor_generator.per_cell != 1:
            raise ValueError(f"a shape branch needs one base anchor per cell, not {anchor_generator.per_cell}")
        if getattr(head, "needs_shapes", False) and not shaped:
            raise ValueError("feature adaption needs a guide with a shape branch; set the head's adaption to null")
        if refiner is not None and not (_takes(criterion, "refined") and _takes(selector, "refine")):
            raise ValueError(
                "a refiner needs a criterion that takes 'refined' and a selector that takes 'refine'; "
                "set refiner to null"
            )
        self.in_features, self.anchor_generator = list(in_features), anchor_generator
        self.head, self.guide, self.refiner = head, guide, refiner
        self.assigner, self.sampler, self.coder = assigner, sampler, coder
        self.criterion, self.selector, self.assign_base_anchors = criterion, selector, assign_base_anchors

    def fit_to(self, maps: Mapping[str, ShapeSpec], size_divisibility: int) -> None:
        """Check the stage against a backbone's ``output_shape()``, and tell it how images are padded."""
        if missing := [name for name in self.in_features if name not in maps]:
            raise ValueError(f"in_features names {missing}, and the backbone gives {list(maps)}")
        strides = [maps[name].stride for name in self.in_features]
        if strides != self.anchor_generator.strides:
            raise ValueError(
                f"anchor_generator.strides is {self.anchor_generator.strides}, and the backbone's maps "
                f"{self.in_features} have the strides {strides}"
            )
        self.anchor_generator.size_divisibility = size_divisibility

    def prepare(self, features: dict[str, Tensor], image_sizes: Tensor) -> Prepared:
        maps = [features[name] for name in self.in_features]
        anchors, towers = self.anchor_generator(level_shapes(maps), image_sizes), self.head.towers(maps)
        detail = None if self.refiner is None else features[DETAIL]
        if self.guide is None:
            return Prepared(towers, anchors, anchors, None, image_sizes, detail)
        guidance = self.guide(towers, anchors)
        return Prepared(towers, anchors, guidance.anchors, guidance, image_sizes, detail)

    def losses(self, prepared: Prepared, gt: GroundTruth) -> dict[str, LossTerm]:
        towers, base_anchors, anchors, guidance, *_ = prepared
        predictions = None  # the matches may show that only some are needed
        if getattr(self.assigner, "needs_predictions", False) or not (self.sampler or self._adapts_positives_only(gt)):
            predictions = self.head(towers, guidance)
        matches, quality = self.assign(prepared, gt, predictions)
        terms = {}
        if self.guide is not None and guidance is not None:
            terms = self.guide.losses(guidance, base_anchors, gt, matches)

        matches = matches.masked_fill((matches == BACKGROUND) & anchors.spread(anchors.crowded_cells(gt)), IGNORED)
        unmatched = LossTerm((gt.valid & (positives_per_object(matches, gt) == 0)).sum(), gt.valid.sum())
        if self.sampler is not None:
            index, matches = self.sampler(matches)
            predictions = self.head.at(towers, guidance, index) if predictions is None else predictions.take(index)
            anchors, quality = anchors.take(index), None if quality is None else take(quality, index)
        if predictions is None:
            predictions = self.head(towers, guidance, boxes_needed=matches >= 0)
        optional: dict[str, Any] = {} if quality is None else {"quality": quality}
        if self.refiner is not None:
            optional["refined"] = self._refine_positives(prepared, predictions.deltas, anchors, matches >= 0, gt)
        terms |= self.criterion(predictions, anchors, matches, gt, self.coder, **optional)
        return terms | {"unmatched_objects": unmatched}

    def _adapts_positives_only(self, gt: GroundTruth) -> bool:
        """For boxes, as our criterion weighs no others. Only a CPU can list the positives without waiting."""
        is_ours = type(self.head) is DenseHead and type(self.criterion) is Criterion
        return is_ours and self.head.box_adaption is not None and gt.boxes.is_cpu

    def _refine_positives(
        self, prepared: Prepared, deltas: Tensor, anchors: Anchors, positive: Tensor, gt: GroundTruth
    ) -> tuple[Tensor, Refinement]:
        count = min(positive.shape[1], REFINED_PER_SLOT * gt.boxes.shape[1], MAX_REFINED)
        if positive.is_cpu and not torch.compiler.is_compiling():  # a CPU need not work on padding
            count = int(positive.sum(1).max().clamp(1, count))
        index = positive.float().topk(count, sorted=False).indices
        chosen = anchors.take(index)
        return index, self._refine(prepared, chosen._replace(boxes=self.coder.decode(take(deltas, index), chosen)))

    def _refine(self, prepared: Prepared, starts: Anchors) -> Refinement:
        assert self.refiner is not None
        return self.refiner(prepared.towers.box, prepared.detail, prepared.anchors, starts)

    @torch.no_grad()
    def assign(
        self, prepared: Prepared, gt: GroundTruth, predictions: Predictions | None
    ) -> tuple[Tensor, Tensor | None]:
        """The assigner's matches, and its soft targets if it gives any."""
        anchors = prepared.base_anchors if self.assign_base_anchors else prepared.anchors
        if predictions is not None and getattr(self.assigner, "needs_predictions", False):
            boxes = self.coder.decode(predictions.deltas, prepared.anchors)
            result = self.assigner(anchors, gt, Predicted(predictions.logits.sigmoid(), boxes))
        else:
            result = self.assigner(anchors, gt)
        return result if isinstance(result, tuple) else (result, None)

    @torch.no_grad()
    def detect(self, prepared: Prepared, selector: Selector, filtered: bool = True) -> Detections:
        """Each image's best boxes. A guide's location filter applies if ``filtered``, which it is not in training."""
        anchors, kept = prepared.anchors, None
        if filtered and prepared.guidance is not None:
            kept = prepared.guidance.kept
            anchors = anchors._replace(valid=anchors.spread(kept))
        predictions = self.head(prepared.towers, prepared.guidance, kept)
        optional = {} if self.refiner is None else {"refine": partial(self._refine, prepared)}
        return selector(predictions, anchors, self.coder, prepared.image_sizes, **optional)


def _takes(part: Callable, argument: str) -> bool:
    parameters = inspect.signature(part).parameters.values()
    return any(own.name == argument or own.kind is own.VAR_KEYWORD for own in parameters)
