"""The padded tensors that flow between a detector's parts.

Shapes throughout ``modeling``: N images, M padded objects, K classes, L pyramid levels, P cells over all levels,
A anchors per cell, R = P * A anchors, S sampled anchors, D detections.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F

from ..ops.boxes import nonempty
from ..ops.pyramid import take

# An assigner gives each anchor an object's index, or one of these.
BACKGROUND = -1
IGNORED = -2

MIN_OBJECT_SLOTS = 8


class GroundTruth(NamedTuple):
    boxes: Tensor  # (N, M, 4)
    classes: Tensor  # (N, M)
    valid: Tensor  # (N, M): a real object, rather than padding or a crowd
    crowd: Tensor  # (N, M): a region in which background gets no loss

    @classmethod
    def pad(cls, instances: Sequence[Instances], crowds: Sequence[Tensor | None] | None = None) -> "GroundTruth":
        """Pad each image's objects, then its crowd boxes, to a power of two, so that batches take few shapes."""
        boxes = [image.gt_boxes.tensor for image in instances]
        if crowds is not None:
            boxes = [
                own if crowd is None else torch.cat([own, crowd]) for own, crowd in zip(boxes, crowds, strict=True)
            ]
        slots = 1 << (max(MIN_OBJECT_SLOTS, *map(len, boxes)) - 1).bit_length()
        padded = torch.stack([F.pad(own, (0, 0, 0, slots - len(own))) for own in boxes])
        classes = torch.stack([F.pad(image.gt_classes, (0, slots - len(image)), value=-1) for image in instances])
        real = nonempty(padded)
        return cls(padded, classes.clamp(min=0), real & (classes >= 0), real & (classes < 0))


class Predictions(NamedTuple):
    """A head's output, in float32."""

    logits: Tensor  # (N, R, K)
    deltas: Tensor  # (N, R, 4), for the box coder
    centerness: Tensor | None  # (N, R) logits

    def take(self, index: Tensor) -> "Predictions":
        """Those of the ``(N, S)`` chosen anchors."""
        centerness = None if self.centerness is None else take(self.centerness, index)
        return Predictions(take(self.logits, index), take(self.deltas, index), centerness)


class Predicted(NamedTuple):
    """What a head predicts at present, decoded and without gradient, for an assigner that asks for it."""

    scores: Tensor  # (N, R, K) class probabilities, before any centerness
    boxes: Tensor  # (N, R, 4)


class Detections(NamedTuple):
    """Each image's best boxes first, then padding."""

    boxes: Tensor  # (N, D, 4)
    scores: Tensor  # (N, D)
    classes: Tensor  # (N, D)
    logits: Tensor  # (N, D), the class logits behind the scores
    valid: Tensor  # (N, D)

    def unpad(self) -> list["Detections"]:
        """Each image's real rows, without the batch axis. This waits for the device."""
        counts = self.valid.sum(1).tolist()
        return [Detections(*(field[image, :count] for field in self)) for image, count in enumerate(counts)]


class LossTerm(NamedTuple):
    """A loss or a statistic as ``total / max(divisor, 1)``, kept apart so that no collective runs inside a step."""

    total: Tensor
    divisor: Tensor
    across_ranks: bool = False  # divide by the count of the whole batch, not of this process's share
