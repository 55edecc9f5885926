"""Box coders: what a head's four numbers mean."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ...ops.boxes import around, centers, distances, sizes
from ..anchors import Anchors

MAX_LOG_SCALE = math.log(1000 / 16)
MIN_DISTANCE, MAX_DISTANCE = 1e-3, 1e5  # limits under a logarithm and after an exponential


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


class PointCoder:
    """Distances from the anchor's centre to the left, top, right and bottom side, as in FCOS. Its size plays no part.

    Args:
        activation: what keeps a distance positive, "relu" or "exp".
        in_strides: measure in the level's strides rather than in pixels. The first FCOS used "exp" and pixels.
    """

    def __init__(self, *, activation: str = "relu", in_strides: bool = True) -> None:
        if activation not in ("relu", "exp"):
            raise ValueError(f"activation must be 'relu' or 'exp', not {activation!r}")
        self.activation, self.in_strides = activation, in_strides

    def encode(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        reach = distances(centers(anchors.boxes), boxes) / self._unit(anchors)
        return reach if self.activation == "relu" else reach.clamp(min=MIN_DISTANCE).log()

    def decode(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        reach = deltas.relu() if self.activation == "relu" else deltas.clamp(max=math.log(MAX_DISTANCE)).exp()
        before, after = (reach * self._unit(anchors)).split(2, -1)
        points = centers(anchors.boxes)
        return torch.cat([points - before, points + after], -1)

    def _unit(self, anchors: Anchors) -> Tensor | float:
        return anchors.strides[..., None] if self.in_strides else 1.0


def _scale(deltas: Tensor, factors: Sequence[float]) -> Tensor:
    """Multiply by plain numbers: a tensor of them would have to be copied to the device at each step."""
    return torch.stack([delta * factor for delta, factor in zip(deltas.unbind(-1), factors, strict=True)], -1)
