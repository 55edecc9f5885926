"""Classification, box and centerness losses of a dense head."""

import torch
from detectron2.utils import comm
from torch import Tensor
from torch.nn import functional as F

from ...ops.boxes import centers, distances, iou
from ...ops.pyramid import take
from ..anchors import Anchors
from ..structures import IGNORED, GroundTruth, LossTerm, Predictions
from .coders import Coder
from .losses import BoxLoss, ClassLoss
from .refiner import Refinement
from .sampler import count_per_image, sample_size

BOX_WEIGHTINGS = ("uniform", "centerness", "quality")
NORMALIZERS = ("positives", "sample", "quality")


class Criterion:
    """Turns predictions and matches into sums and counts.

    A positive's quality is its soft target from the assigner, or else the IoU of its predicted box.

    Args:
        box_weighting: what weights each positive's box loss: "uniform", its "centerness" target or its "quality".
            With the last two, the box loss is divided by the sum of these weights. None takes centerness if the
            head has it, else quality if the class loss learns that, and else uniform.
        normalizer: what divides the other losses: the number of "positives", the size of the "sample", or the sum of
            the positives' "quality".
        centerness_weight: of the centerness loss, and of the loss on a refiner's predicted IoU.
        across_ranks: count over the whole batch (ATSS, FCOS) rather than per process.
    """

    def __init__(
        self,
        *,
        class_loss: ClassLoss,
        box_loss: BoxLoss,
        box_weighting: str | None = None,
        normalizer: str = "positives",
        class_weight: float = 1.0,
        box_weight: float = 1.0,
        centerness_weight: float = 1.0,
        across_ranks: bool = False,
    ) -> None:
        for name, loss, example in ("class_loss", class_loss, "FocalLoss"), ("box_loss", box_loss, "GIoULoss"):
            if not callable(loss) or isinstance(loss, type):
                raise ValueError(f"{name} must be a loss, such as L({example})(), not {loss!r}")
        if box_weighting not in (None, *BOX_WEIGHTINGS):
            raise ValueError(f"box_weighting must be one of {BOX_WEIGHTINGS}, not {box_weighting!r}")
        if normalizer not in NORMALIZERS:
            raise ValueError(f"normalizer must be one of {NORMALIZERS}, not {normalizer!r}")
        self.class_loss, self.box_loss = class_loss, box_loss
        self.box_weighting, self.normalizer, self.across_ranks = box_weighting, normalizer, across_ranks
        self.class_weight, self.box_weight, self.centerness_weight = class_weight, box_weight, centerness_weight

    def __call__(
        self,
        predictions: Predictions,
        anchors: Anchors,
        matches: Tensor,
        gt: GroundTruth,
        coder: Coder,
        quality: Tensor | None = None,
        refined: tuple[Tensor, Refinement] | None = None,
    ) -> dict[str, LossTerm]:
        """``quality`` is ``(N, R)``, and given only by an assigner with soft targets.

        ``refined`` is a refiner's step for the anchors of an ``(N, S)`` index. A predicted box's IoU is then that after
        the step, and each step has half the box loss.
        """
        logits, deltas = predictions.logits, predictions.deltas
        positive, objects, anchor_boxes = matches >= 0, matches.clamp(min=0), anchors.boxes.detach()
        classes = torch.where(positive, take(gt.classes, objects), -1)
        targets = classes[..., None] == torch.arange(logits.shape[-1], device=logits.device)  # (N, R, K)
        # Every other anchor gets itself as its box: harmless under a log, where masking afterwards would leave NaN.
        boxes = torch.where(positive[..., None], take(gt.boxes, objects), anchor_boxes)

        if refined is not None:
            index, step = refined
            step_boxes = take(boxes, index)
            step_iou = iou(step.decode().detach(), step_boxes)

        weights = {"uniform": positive}  # each is (N, R), and zero but at positives
        learns_quality = getattr(self.class_loss, "needs_quality", False)
        soft = quality is not None or learns_quality
        natural = "centerness" if predictions.centerness is not None else "quality" if learns_quality else "uniform"
        box_weighting = self.box_weighting or natural
        if soft or "quality" in (box_weighting, self.normalizer):
            if quality is None:
                quality = iou(coder.decode(deltas, anchors).detach(), boxes)
                quality = quality if refined is None else quality.scatter(1, index, step_iou)
            weights["quality"] = quality * positive
        if soft:
            targets = targets * weights["quality"][..., None].to(logits.dtype)
        if self.normalizer == "quality":
            count = weights["quality"].sum()
        else:
            count = sample_size(matches) if self.normalizer == "sample" else count_per_image(positive)

        losses = self.class_loss(logits, targets).sum(-1) * (matches != IGNORED)
        terms = {"loss_cls": self._term(self.class_weight, losses, count)}

        if predictions.centerness is not None:
            weights["centerness"] = centerness(anchor_boxes, boxes) * positive
            losses = F.binary_cross_entropy_with_logits(predictions.centerness, weights["centerness"], reduction="none")
            terms["loss_centerness"] = self._term(self.centerness_weight, losses * positive, count)
        elif box_weighting == "centerness":
            raise ValueError("the head has no centerness; set criterion.box_weighting to uniform or quality")

        box_weights = weights[box_weighting]
        losses = self.box_loss(deltas, boxes, anchors, coder) * box_weights
        box_count = count if box_weighting == "uniform" else box_weights.sum()
        if refined is None:
            return terms | {"loss_box_reg": self._term(self.box_weight, losses, box_count)}

        step_losses = self.box_loss(step.deltas, step_boxes, step.starts, step.coder)
        iou_losses = F.binary_cross_entropy_with_logits(step.iou_logits, step_iou, reduction="none")
        step_weights, step_positive = take(box_weights, index), take(positive, index)
        return terms | {
            "loss_box_reg": self._term(self.box_weight / 2, losses, box_count),
            "loss_box_refined": self._term(self.box_weight / 2, step_losses * step_weights, step_weights.sum()),
            "loss_iou": self._term(self.centerness_weight, iou_losses * step_positive, step_positive.sum()),
        }

    def _term(self, weight: float, losses: Tensor, count: Tensor) -> LossTerm:
        return LossTerm(weight * losses.sum(), count, self.across_ranks)


def centerness(anchor_boxes: Tensor, boxes: Tensor) -> Tensor:
    """FCOS's measure of how near an anchor's centre is to its box's centre, from 0 at a side to 1.

    An anchor centred outside its box is positive only for want of a better one, so it gets 1.
    """
    near, far = distances(centers(anchor_boxes), boxes).split(2, -1)
    along_x, along_y = (near.minimum(far) / near.maximum(far)).unbind(-1)
    return torch.where((along_x > 0) & (along_y > 0), along_x * along_y, 1).sqrt()


def divide_terms(terms: dict[str, LossTerm]) -> dict[str, Tensor]:
    """Each total over its count. Every process must call this at every step, even one with no objects."""
    world_size = comm.get_world_size()
    counts = {name: term.divisor.clamp(min=1) for name, term in terms.items()}
    shared = [name for name, term in terms.items() if term.across_ranks]
    if shared and world_size > 1:
        totals = torch.stack([terms[name].divisor.float() for name in shared])
        torch.distributed.all_reduce(totals)
        counts.update(zip(shared, totals.clamp(min=1) / world_size, strict=True))  # gradients are averaged later
    return {name: term.total / counts[name] for name, term in terms.items()}
