"""A feature pyramid as one list of P cells, ordered by level, row and column."""

from collections.abc import Sequence

import torch
from torch import Tensor

LevelShapes = Sequence[tuple[int, int]]  # each level's height and width


def level_shapes(maps: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(level.shape[2], level.shape[3]) for level in maps]


def flatten_levels(maps: Sequence[Tensor]) -> Tensor:
    """L maps ``(N, C, H, W)`` to ``(N, P, C)``."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], 1)


def split_levels(cells: Tensor, shapes: LevelShapes) -> list[Tensor]:
    """``(N, P, C)`` to L channels-last maps ``(N, C, H, W)``."""
    levels = cells.split([height * width for height, width in shapes], 1)
    return [level.unflatten(1, shape).permute(0, 3, 1, 2) for level, shape in zip(levels, shapes, strict=True)]


def cell_positions(height: int, width: int, device: torch.device) -> Tensor:
    """The column and row of each cell of one level, ``(H * W, 2)``."""
    rows, columns = torch.meshgrid(
        torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij"
    )
    return torch.stack([columns, rows], -1).flatten(0, 1)


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick ``(N, ...)`` positions from each image's list ``(1 | N, R, *item)``, giving ``(N, ..., *item)``."""
    images = torch.arange(index.shape[0], device=index.device).view(-1, *[1] * (index.dim() - 1))
    return values.expand(index.shape[0], *values.shape[1:])[images, index]


def paint(rectangles: Tensor, chosen: Tensor, height: int, width: int) -> Tensor:
    """Which cells ``(N, H * W)`` lie in any chosen rectangle ``(N, M, 4)``, given in cells with both ends included.

    A rectangle is the outer product of its rows and its columns, so one matrix product paints them all.
    """
    x1, y1, x2, y2 = rectangles[..., None].unbind(-2)  # (N, M, 1)
    rows, columns = torch.arange(height, device=chosen.device), torch.arange(width, device=chosen.device)
    in_rows = (y1 <= rows) & (rows <= y2) & chosen[..., None]  # (N, M, H)
    in_columns = (x1 <= columns) & (columns <= x2)  # (N, M, W)
    return (in_rows.float().mT @ in_columns.float()).flatten(1) > 0
