"""A feature pyramid as one list of P cells, ordered by level, row and column."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor

LevelShapes = Sequence[tuple[int, int]]  # each level's height and width
_held: ContextVar[dict] = ContextVar("held")


def kept_per_size[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Keeps the latest results of ``function(shapes, device, *settings)``. Callers must not write to them."""
    cached = lru_cache(maxsize=16)(torch.inference_mode(False)(function))

    @wraps(function)
    def call(shapes: LevelShapes, device: torch.device, *settings: Any) -> Result:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # a trace must work for other sizes
            return function(shapes, device, *settings)
        held, key = _held.get({}), (function, tuple(shapes), device, *settings)
        if key not in held:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # the cache may free its own
                return function(shapes, device, *settings)
            held[key] = cached(*key[1:])
        return held[key]

    return call


@contextmanager
def holding_kept() -> Iterator[dict]:
    """Collects what ``kept_per_size`` gives. A CUDA graph may read those results for as long as it holds the dict."""
    token = _held.set({})
    try:
        yield _held.get()
    finally:
        _held.reset(token)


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
    """Which cells ``(N, H * W)`` lie in any chosen rectangle ``(N, M, 4)``, given in cells with both ends included."""
    return paint_lines(rectangles, chosen, *(torch.arange(size, device=chosen.device) for size in (height, width)))


def paint_lines(rectangles: Tensor, chosen: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """``paint``, at the crossings of any ``(H,)`` rows and ``(W,)`` columns.

    A rectangle is the outer product of its rows and its columns, so one matrix product paints them all.
    """
    x1, y1, x2, y2 = rectangles[..., None].unbind(-2)  # (N, M, 1)
    in_rows = (y1 <= rows) & (rows <= y2) & chosen[..., None]  # (N, M, H)
    in_columns = (x1 <= columns) & (columns <= x2)  # (N, M, W)
    return (in_rows.float().mT @ in_columns.float()).flatten(1) > 0
