"""The class losses and box losses that a ``Criterion`` is built of. None of them reduces over anchors."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from ...ops.boxes import centers, giou, sizes
from ...ops.focal_loss import focal_loss
from ..anchors import Anchors
from .coders import Coder


class ClassLoss(Protocol):
    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The ``(N, R, K)`` losses of as many logits.

        ``targets`` are boolean, or each positive's quality if the assigner gives one or the loss has
        ``needs_quality = True``.
        """


class BoxLoss(Protocol):
    def __call__(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, coder: Coder) -> Tensor:
        """The ``(N, R)`` losses of the head's deltas, whose targets are ``boxes``."""


class FocalLoss:
    """Lin et al., ICCV 2017."""

    def __init__(self, *, alpha: float = 0.25, gamma: float = 2.0) -> None:
        self.alpha, self.gamma = alpha, gamma

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            raise ValueError("FocalLoss cannot learn the assigner's soft targets; use QualityFocalLoss or BCELoss")
        return focal_loss(logits, targets, self.alpha, self.gamma)


class QualityFocalLoss:
    """Quality Focal Loss (Li et al., NeurIPS 2020): the class score learns how good its box is."""

    needs_quality = True

    def __init__(self, *, gamma: float = 2.0) -> None:
        self.gamma = gamma

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return losses * (logits.sigmoid() - targets).abs().pow(self.gamma)


class BCELoss:
    """Binary cross-entropy, as in an RPN."""

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")


class GIoULoss:
    """On decoded boxes (Rezatofighi et al., CVPR 2019)."""

    def __call__(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, coder: Coder) -> Tensor:
        return 1 - giou(coder.decode(deltas, anchors), boxes)


class SmoothL1Loss:
    """On deltas. It turns linear at ``beta``, so 0 gives plain L1."""

    def __init__(self, *, beta: float = 0.0) -> None:
        self.beta = beta

    def __call__(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, coder: Coder) -> Tensor:
        return F.smooth_l1_loss(deltas, coder.encode(boxes, anchors), beta=self.beta, reduction="none").sum(-1)


class BoundedIoULoss:
    """On decoded boxes: the loss of Guided Anchoring's shapes, for a baseline that has only that."""

    def __init__(self, *, beta: float = 0.2) -> None:
        self.beta = beta

    def __call__(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, coder: Coder) -> Tensor:
        return bounded_iou_loss(coder.decode(deltas, anchors), boxes, self.beta)


def bounded_iou_loss(boxes: Tensor, targets: Tensor, beta: float, eps: float = 1e-3) -> Tensor:
    """Tychsen-Smith and Petersson (CVPR 2018). A guided anchor's centre is fixed, so there its terms are constant."""
    size, target_size = sizes(boxes), sizes(targets)
    shift = 2 * (centers(targets) - centers(boxes)).abs()
    position = ((target_size - shift) / (target_size + shift + eps)).clamp(min=0)
    extent = (target_size / (size + eps)).minimum(size / (target_size + eps))
    bounds = torch.cat([position, extent], -1)
    return F.smooth_l1_loss(bounds, torch.ones_like(bounds), beta=beta, reduction="none").sum(-1)
