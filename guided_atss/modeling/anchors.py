"""Anchors laid over a feature pyramid."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..ops.pyramid import LevelShapes, cell_positions, paint, take
from .structures import GroundTruth

SIZE_DIVISIBILITY = 32  # an image alone is padded to this; cells beyond that exist only because of its batch


class Level(NamedTuple):
    """One pyramid level. Cell (row, column) is centred on ``((column + offset) * stride, (row + offset) * stride)``."""

    stride: int
    offset: float
    height: int
    width: int
    start: int  # the index of its first cell among all P
    valid_size: Tensor  # (N, 2): the columns and rows that belong to each image


class Anchors(NamedTuple):
    """Ordered by level, row, column and anchor. A point is an anchor's centre; guided anchors differ per image."""

    boxes: Tensor  # (1 | N, R, 4)
    strides: Tensor  # (1 | N, R)
    valid: Tensor  # (N, R)
    levels: tuple[Level, ...]
    per_cell: int

    def take(self, index: Tensor) -> "Anchors":
        """The ``(N, S)`` chosen anchors, which no longer form a grid."""
        return Anchors(take(self.boxes, index), take(self.strides, index), take(self.valid, index), (), 1)

    def spread(self, per_cell: Tensor) -> Tensor:
        """``(N, P)`` values of cells to ``(N, R)`` values of their anchors."""
        return per_cell[..., None].expand(-1, -1, self.per_cell).flatten(1)

    def crowded_cells(self, gt: GroundTruth) -> Tensor:
        """``(N, P)``: the cell's centre lies in a crowd region."""
        return torch.cat(
            [
                paint(gt.boxes / level.stride - level.offset, gt.crowd, level.height, level.width)
                for level in self.levels
            ],
            1,
        )


class AnchorGenerator(nn.Module):
    """The same shapes at every cell, in proportion to the level's stride.

    Detectron2's generator orders shapes the other way and knows nothing of padding.

    Args:
        scales: an anchor's side, in strides.
        ratios: height over width. Anchors are ordered by ratio, then by scale.
        offset: where in its cell an anchor is centred: 0 for the corner, 0.5 for the middle.
    """

    shapes: Tensor  # (A, 4), centred on the origin, at stride 1

    def __init__(
        self, *, strides: Sequence[int], scales: Sequence[float], ratios: Sequence[float] = (1.0,), offset: float = 0.0
    ) -> None:
        super().__init__()
        self.strides, self.offset = list(strides), offset
        self.size_divisibility = SIZE_DIVISIBILITY  # a detector sets its own
        self.register_buffer("shapes", anchor_shapes(scales, ratios), persistent=False)

    @property
    def per_cell(self) -> int:
        return len(self.shapes)

    def forward(self, shapes: LevelShapes, image_sizes: Tensor) -> Anchors:
        canvas = ceil_div(image_sizes.flip(-1), self.size_divisibility) * self.size_divisibility  # (N, 2) width, height
        levels, boxes, strides, valid = [], [], [], []
        start = 0
        for stride, (height, width) in zip(self.strides, shapes, strict=True):
            cells = cell_positions(height, width, image_sizes.device)[:, None].expand(-1, self.per_cell, -1)
            level = Level(stride, self.offset, height, width, start, ceil_div(canvas, stride))
            centers = (cells + self.offset) * stride  # (H * W, A, 2)
            boxes.append((torch.cat([centers, centers], -1) + self.shapes * stride).flatten(0, 1))
            strides.append(torch.full_like(boxes[-1][:, 0], stride))
            valid.append((cells.flatten(0, 1) < level.valid_size[:, None]).all(-1))
            levels.append(level)
            start += height * width
        return Anchors(torch.cat(boxes)[None], torch.cat(strides)[None], torch.cat(valid, 1), (*levels,), self.per_cell)


def anchor_shapes(scales: Sequence[float], ratios: Sequence[float]) -> Tensor:
    """``(A, 4)`` boxes centred on the origin, ordered by ratio and then by scale."""
    sides, tallness = torch.tensor(list(scales)), torch.tensor(list(ratios)).sqrt()[:, None]
    half = torch.stack([(1 / tallness) * sides, tallness * sides], -1).flatten(0, 1) / 2
    return torch.cat([-half, half], -1)


def ceil_div(values: Tensor, divisor: int) -> Tensor:
    return (values + divisor - 1) // divisor
