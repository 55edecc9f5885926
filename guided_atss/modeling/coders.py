"""Box coders: what a head's four numbers mean."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..ops.boxes import around, centers, sizes
from .anchors import Anchors

MAX_LOG_SCALE = math.log(1000 / 16)


class Coder(Protocol):
    def encode(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        """``(N, R, 4)`` boxes to the deltas that lead there from their anchors."""

    def decode(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        """The inverse of ``encode``."""


class BoxCoder:
    """Shifts and scales the anchor box, as R-CNN does. ``stds`` are the units of dx, dy, dw and dh.

    Unlike Detectron2's ``Box2BoxTransform`` it takes batches, reads nothing on the host, and limits shrinking too.
    """

    def __init__(self, *, stds: Sequence[float] = (1.0, 1.0, 1.0, 1.0)) -> None:
        self.stds = tuple(stds)

    def encode(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        size = sizes(anchors.boxes)
        deltas = torch.cat([(centers(boxes) - centers(anchors.boxes)) / size, (sizes(boxes) / size).log()], -1)
        return _scale(deltas, [1 / std for std in self.stds])

    def decode(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        shift, log_scale = _scale(deltas, self.stds).split(2, -1)
        size = sizes(anchors.boxes)
        return around(
            centers(anchors.boxes) + shift * size, size * log_scale.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()
        )


def _scale(deltas: Tensor, factors: Sequence[float]) -> Tensor:
    """Multiply by plain numbers: a tensor of them would have to be copied to the device at each step."""
    return torch.stack([delta * factor for delta, factor in zip(deltas.unbind(-1), factors, strict=True)], -1)
