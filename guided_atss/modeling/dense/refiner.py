"""A second step for each box, which looks at where the head has put its sides."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...ops.adaption import blend_rows, cell_table, neighbours
from ...ops.boxes import around, centers, sizes
from ...ops.pyramid import flatten_levels, level_shapes
from ..anchors import Anchors
from ..layers import conv_block
from .coders import BoxCoder

DETAIL_STRIDE = 4
DETAIL_CHANNELS = 16
DETAIL = "detail"  # the name of the fine map among the backbone's

# Taps are x and y from a box's centre, in its width and height.
GRID_TAPS = [(x, y) for y in (-0.5, 0.0, 0.5) for x in (-0.5, 0.0, 0.5)]
_UPRIGHT_TAPS = [(side + across, y) for side in (-0.5, 0.5) for y in (-0.3, 0.0, 0.3) for across in (-0.08, 0.0, 0.08)]
SIDE_TAPS = _UPRIGHT_TAPS + [(x, y) for y, x in _UPRIGHT_TAPS]


class Refinement(NamedTuple):
    """The second step of ``(N, S)`` boxes."""

    starts: Anchors  # the boxes before it
    deltas: Tensor
    iou_logits: Tensor
    coder: BoxCoder

    def decode(self) -> Tensor:
        return self.coder.decode(self.deltas, self.starts)


class BoxRefiner(nn.Module):
    """Predicts a correction from the box tower on a 3x3 grid over the box, and from a fine map across its four sides.

    The tower is read one level finer than the box's anchor. The fine map is three narrow convolutions on the image.
    It also predicts the corrected box's IoU, whose square root multiplies the score.

    Args:
        channels: of the head.
    """

    output_layers = ("bbox_pred", "iou_pred")
    box_layers = ()  # its deltas do not follow the stage's coder
    grid_taps: Tensor
    side_taps: Tensor

    def __init__(self, *, channels: int = 256) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv_block(3, 16, 3, 2), conv_block(16, 32, 3, 2), conv_block(32, DETAIL_CHANNELS, 3))
        self.hidden = nn.Linear(len(GRID_TAPS) * channels + len(SIDE_TAPS) * DETAIL_CHANNELS, channels, bias=False)
        self.norm = nn.LayerNorm(channels)
        self.bbox_pred, self.iou_pred = nn.Linear(channels, 4), nn.Linear(channels, 1)
        for layer in self.hidden, self.bbox_pred, self.iou_pred:  # an untrained refiner changes little
            nn.init.normal_(layer.weight, std=0.01)
        nn.init.zeros_(self.bbox_pred.bias)
        self.coder = BoxCoder(stds=(0.125, 0.125, 0.1, 0.1))
        self.register_buffer("grid_taps", torch.tensor(GRID_TAPS), persistent=False)
        self.register_buffer("side_taps", torch.tensor(SIDE_TAPS), persistent=False)

    def forward(self, tower: Sequence[Tensor], detail: Tensor, grid: Anchors, starts: Anchors) -> Refinement:
        """No gradient reaches the boxes of ``starts``.

        Args:
            detail: the result of ``stem``.
            grid: the anchors of the tower's cells.
            starts: the boxes to refine, each with the stride of its anchor.
        """
        boxes = starts.boxes.detach()
        center, size = centers(boxes), sizes(boxes).clamp(min=1)  # deltas count in sizes
        starts, center, size = starts._replace(boxes=around(center, size)), center[:, :, None], size[:, :, None]
        levels = grid.level_table()
        finer = ((starts.strides[..., None] > levels[:, 0]).sum(-1, keepdim=True) - 1).clamp(min=0)  # (N, S, 1)
        stride, width, first = levels[finer].unbind(-1)
        height = cell_table(level_shapes(tower), levels.device)[:, 3][first]  # each cell knows its level's
        points = (center + size * self.grid_taps) / stride[..., None] - grid.levels[0].offset
        over = _sample(flatten_levels(tower), points, first, width, height)

        detail_height, detail_width = (torch.full_like(first, side) for side in detail.shape[2:])
        points = (center + size * self.side_taps) / DETAIL_STRIDE - 0.5
        across = _sample(flatten_levels([detail]), points, 0, detail_width, detail_height)
        hidden = self.norm(self.hidden(torch.cat([over, across.to(over.dtype)], 1))).relu_()
        deltas, iou_logits = (layer(hidden).to(center.dtype) for layer in (self.bbox_pred, self.iou_pred))
        return Refinement(starts, deltas.view_as(starts.boxes), iou_logits.view_as(starts.strides), self.coder)


def _sample(cells: Tensor, points: Tensor, first: Tensor | int, width: Tensor, height: Tensor) -> Tensor:
    """Bilinear samples ``(N * S, T * C)`` of ``(N, P, C)`` cells, at ``(N, S, T, 2)`` columns and rows.

    The last three arguments place each box's map among the cells. Beyond that map lie zeros.
    """
    count, per_image, channels = cells.shape
    origin = torch.arange(count, device=cells.device)[:, None, None] * per_image + first
    columns, rows = (neighbours(0, at, side) for at, side in zip(points.unbind(-1), (width, height), strict=True))
    corners = torch.stack([origin + y * width + x for y, _ in rows for x, _ in columns], -1)
    blend = torch.stack([along_y * along_x for _, along_y in rows for _, along_x in columns], -1)
    samples = blend_rows(cells.flatten(0, 1), corners.view(-1, 4), blend.view(-1, 4))
    return samples.view(-1, points.shape[2] * channels)
