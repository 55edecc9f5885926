"""Where a large photo's tiles lie, for training and predicting alike. It needs no PyTorch.

A window is x0, y0, x1, y1 in the photo's pixels, and ``tile`` is a tile's shorter side in them.
"""

import math

import numpy as np

from ..utils.errors import UserError

OVERLAP = 0.25  # the least, as a share of ``tile``. An object up to this size is whole in some tile.
LARGE = 0.75  # of ``tile``: the whole photo's pass reports only longer objects, since it sees the others badly
MAX_ASPECT = 16 / 9
MAX_TILES = 10_000

Window = tuple[int, int, int, int]


def tile_shape(height: int, width: int, tile: int, aspect: float) -> tuple[int, int]:
    """Rows and columns. A tile has the ``aspect`` of the model's input, and lies as its photo does."""
    longer = round(tile * min(max(aspect, 1), MAX_ASPECT))
    rows, columns = (tile, longer) if width >= height else (longer, tile)
    return min(rows, height), min(columns, width)


def tile_windows(
    height: int, width: int, tile: int, aspect: float, canvas: tuple[int, int] | None = None
) -> list[Window]:
    """Evenly spread tiles of one size. One, if it is enough. They have the shape of any fixed ``canvas``."""
    rows, columns = tile_shape(height, width, tile, aspect)
    if canvas:
        rows, columns = (
            min(side, own * tile // min(canvas)) for side, own in zip((height, width), canvas, strict=True)
        )
    tops, lefts = _starts(height, rows, OVERLAP * tile), _starts(width, columns, OVERLAP * tile)
    if len(tops) * len(lefts) > MAX_TILES:
        raise UserError(f"A photo of {width}x{height} would have over {MAX_TILES:,} tiles. Give a larger --tile.")
    return [(left, top, left + columns, top + rows) for top in tops for left in lefts]


def _starts(length: int, side: int, overlap: float) -> list[int]:
    steps = math.ceil((length - side) / (side - overlap)) if length > side else 0
    return np.linspace(0, length - side, steps + 1).round().astype(int).tolist()
