"""Anchors laid over a feature pyramid."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..ops.pyramid import LevelShapes, cell_positions, kept_per_size, paint_lines, take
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
        shapes, strides = self._layout()
        rows, columns, cells = _lines(shapes, gt.boxes.device, strides, self.levels[0].offset)
        return paint_lines(gt.boxes, gt.crowd, rows, columns)[:, cells]

    def level_table(self) -> Tensor:
        """``(L, 3)`` on the device: each level's stride, width and start."""
        shapes, strides = self._layout()
        return _grid(shapes, self.boxes.device, strides)[2]

    def _layout(self) -> tuple[LevelShapes, tuple[int, ...]]:
        return [(level.height, level.width) for level in self.levels], tuple(level.stride for level in self.levels)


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
        corners, cell_strides, table = _grid(shapes, image_sizes.device, tuple(self.strides))
        padded = ceil_div(image_sizes.flip(-1), self.size_divisibility) * self.size_divisibility  # (N, 2) width, height
        valid_sizes = ceil_div(padded, table[:, :1, None]).unbind()
        levels, start = [], 0
        for stride, (height, width), valid_size in zip(self.strides, shapes, valid_sizes, strict=True):
            levels.append(Level(stride, self.offset, height, width, start, valid_size))
            start += height * width

        strides = cell_strides.to(self.shapes.dtype)[:, None]  # (P, 1)
        centers = corners + self.offset * strides
        boxes = torch.cat([centers, centers], -1)[:, None] + self.shapes * strides[..., None]  # (P, A, 4)
        valid = (corners < padded[:, None]).all(-1, keepdim=True).expand(-1, -1, self.per_cell)
        strides = strides.repeat(1, self.per_cell)
        return Anchors(boxes.flatten(0, 1)[None], strides.flatten()[None], valid.flatten(1), (*levels,), self.per_cell)

    def for_image(self, size: tuple[int, int]) -> Anchors:
        """The anchors of one input image of this height and width, with no model run."""
        image_sizes = torch.tensor([size], device=self.shapes.device)
        padded = ceil_div(image_sizes[0], self.size_divisibility) * self.size_divisibility
        return self([tuple(ceil_div(padded, stride).tolist()) for stride in self.strides], image_sizes)


@kept_per_size
def _grid(shapes: LevelShapes, device: torch.device, strides: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Each cell's top left corner ``(P, 2)`` and stride ``(P,)``, and ``Anchors.level_table``."""
    corners, cell_strides, table, start = [], [], [], 0
    for (height, width), stride in zip(shapes, strides, strict=True):
        corners.append(cell_positions(height, width, device) * stride)
        cell_strides.append(torch.full_like(corners[-1][:, 0], stride))
        table += [torch.full((), value, dtype=torch.int64, device=device) for value in (stride, width, start)]
        start += height * width
    return torch.cat(corners), torch.cat(cell_strides), torch.stack(table).view(-1, 3)


@kept_per_size
def _lines(shapes: LevelShapes, device: torch.device, strides: tuple[int, ...], offset: float) -> tuple[Tensor, ...]:
    """The centres of all levels' rows and of their columns, and where each of the P cells lies among the crossings."""
    rows, columns, cells = [], [], []
    top, left, all_columns = 0, 0, sum(width for _, width in shapes)
    for (height, width), stride in zip(shapes, strides, strict=True):
        down, across = torch.arange(height, device=device), torch.arange(width, device=device)
        rows.append((down + offset) * stride)
        columns.append((across + offset) * stride)
        cells.append(((top + down[:, None]) * all_columns + left + across).flatten())
        top, left = top + height, left + width
    return torch.cat(rows), torch.cat(columns), torch.cat(cells)


def anchor_shapes(scales: Sequence[float], ratios: Sequence[float]) -> Tensor:
    """``(A, 4)`` boxes centred on the origin, ordered by ratio and then by scale."""
    sides, tallness = torch.tensor(list(scales)), torch.tensor(list(ratios)).sqrt()[:, None]
    half = torch.stack([(1 / tallness) * sides, tallness * sides], -1).flatten(0, 1) / 2
    return torch.cat([-half, half], -1)


def ceil_div(values: Tensor, divisor: int | Tensor) -> Tensor:
    return (values + divisor - 1) // divisor
