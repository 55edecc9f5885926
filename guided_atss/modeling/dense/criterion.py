"""Classification, box and centerness losses of a dense head."""

import torch
from detectron2.utils import comm
from torch import Tensor
from torch.nn import functional as F

from ...ops.boxes import centers, distances, giou, iou
from ...ops.focal_loss import focal_loss
from ...ops.pyramid import take
from ..anchors import Anchors
from ..structures import IGNORED, GroundTruth, LossTerm, Predictions
from .coders import Coder
from .sampler import count_per_image, sample_size


class Criterion:
    """Turns predictions and matches into sums and counts.

    Args:
        class_loss: "focal", divided by the number of positives; "bce", divided by the size of the sample; or
            "quality", a focal loss whose target is the IoU of the predicted box (Li et al., NeurIPS 2020).
            The box loss is divided alike, unless there is centerness or that IoU to weight and divide it.
        box_loss: "giou" on decoded boxes, or "smooth_l1" on deltas.
        beta: where smooth L1 turns linear; 0 gives plain L1.
        across_ranks: count positives over the whole batch (ATSS, FCOS) rather than per process.
    """

    def __init__(
        self,
        *,
        class_loss: str = "focal",
        box_loss: str = "giou",
        alpha: float = 0.25,
        gamma: float = 2.0,
        beta: float = 0.0,
        class_weight: float = 1.0,
        box_weight: float = 1.0,
        centerness_weight: float = 1.0,
        across_ranks: bool = False,
    ) -> None:
        if class_loss not in ("focal", "bce", "quality"):
            raise ValueError(f"class_loss must be 'focal', 'bce' or 'quality', not {class_loss!r}")
        if box_loss not in ("giou", "smooth_l1"):
            raise ValueError(f"box_loss must be 'giou' or 'smooth_l1', not {box_loss!r}")
        self.class_loss, self.box_loss = class_loss, box_loss
        self.alpha, self.gamma, self.beta = alpha, gamma, beta
        self.class_weight, self.box_weight, self.centerness_weight = class_weight, box_weight, centerness_weight
        self.across_ranks = across_ranks

    def __call__(
        self, predictions: Predictions, anchors: Anchors, matches: Tensor, gt: GroundTruth, coder: Coder
    ) -> dict[str, LossTerm]:
        positive, objects, anchor_boxes = matches >= 0, matches.clamp(min=0), anchors.boxes.detach()
        classes = torch.where(positive, take(gt.classes, objects), -1)
        # Every other anchor gets itself as its box: harmless under a log, where masking afterwards would leave NaN.
        boxes = torch.where(positive[..., None], take(gt.boxes, objects), anchor_boxes)

        count = sample_size(matches) if self.class_loss == "bce" else count_per_image(positive)
        box_weights, box_count = positive, count
        if self.class_loss == "quality":
            box_weights = iou(coder.decode(predictions.deltas, anchors).detach(), boxes) * positive
            box_count = box_weights.sum()
        class_losses = self._class_losses(predictions.logits, classes, box_weights) * (matches != IGNORED)
        terms = {"loss_cls": LossTerm(self.class_weight * class_losses.sum(), count, self.across_ranks)}

        if predictions.centerness is not None:
            box_weights = centerness(anchor_boxes, boxes) * positive
            box_count = box_weights.sum()
            losses = F.binary_cross_entropy_with_logits(predictions.centerness, box_weights, reduction="none")
            terms["loss_centerness"] = LossTerm(
                self.centerness_weight * (losses * positive).sum(), count, self.across_ranks
            )

        box_losses = self._box_losses(predictions.deltas, boxes, anchors, coder) * box_weights
        terms["loss_box_reg"] = LossTerm(self.box_weight * box_losses.sum(), box_count, self.across_ranks)
        return terms

    def _class_losses(self, logits: Tensor, classes: Tensor, quality: Tensor) -> Tensor:
        targets = classes[..., None] == torch.arange(logits.shape[-1], device=logits.device)  # (N, R, K)
        if self.class_loss == "focal":
            return focal_loss(logits, targets, self.alpha, self.gamma).sum(-1)
        scores = targets * quality[..., None].to(logits.dtype)
        losses = F.binary_cross_entropy_with_logits(logits, scores, reduction="none")
        if self.class_loss == "quality":
            losses = losses * (logits.sigmoid() - scores).abs().pow(self.gamma)
        return losses.sum(-1)

    def _box_losses(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, coder: Coder) -> Tensor:
        if self.box_loss == "giou":
            return 1 - giou(coder.decode(deltas, anchors), boxes)
        return F.smooth_l1_loss(deltas, coder.encode(boxes, anchors), beta=self.beta, reduction="none").sum(-1)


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
