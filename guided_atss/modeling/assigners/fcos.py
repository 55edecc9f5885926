"""Assignment by position and size, as in FCOS (Tian et al., ICCV 2019)."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ...ops.boxes import area, centers
from ..anchors import Anchors
from ..structures import BACKGROUND, IGNORED, GroundTruth
from .common import CHUNK, INSIDE_MARGIN


class FCOSAssigner:
    """An anchor is positive for the smallest object that holds its centre and suits its level. Its size plays no part.

    Args:
        size_bounds: where each level's range ends and the next begins, in pixels from the anchor's centre to the
            object's farthest side. Both ends belong to a range.
        center_radius: centre sampling. The anchor's centre must also be less than this many strides from the object's,
            along both axes.
        margin: how far inside the object the centre must be, in pixels.
    """

    def __init__(
        self,
        *,
        size_bounds: Sequence[float] = (64.0, 128.0, 256.0, 512.0),
        center_radius: float | None = None,
        margin: float = INSIDE_MARGIN,
    ) -> None:
        self.ranges = list(pairwise([0.0, *size_bounds, math.inf]))
        if any(low >= high for low, high in self.ranges):
            raise ValueError(f"size_bounds must be positive and rising, not {list(size_bounds)}")
        if center_radius is not None and center_radius <= 0:
            raise ValueError(f"center_radius must be positive or None, not {center_radius}")
        self.center_radius, self.margin = center_radius, margin

    def __call__(self, anchors: Anchors, gt: GroundTruth) -> Tensor:
        if len(anchors.levels) != len(self.ranges):
            raise ValueError(
                f"{len(anchors.levels)} pyramid levels need {len(anchors.levels) - 1} size_bounds, "
                f"not {len(self.ranges) - 1}"
            )
        areas = torch.where(gt.valid, area(gt.boxes), torch.inf)[..., None]
        smallest = areas.new_full(anchors.valid.shape, torch.inf)
        matches = torch.full_like(anchors.valid, BACKGROUND, dtype=torch.long)
        for first in range(0, gt.boxes.shape[1], CHUNK):
            chunk = slice(first, first + CHUNK)
            least, owner = torch.where(self._suits(anchors, gt.boxes[:, chunk]), areas[:, chunk], torch.inf).min(1)
            matches, smallest = torch.where(least < smallest, first + owner, matches), smallest.minimum(least)
        return torch.where(anchors.valid, matches, IGNORED)

    def _suits(self, anchors: Anchors, boxes: Tensor) -> Tensor:
        """``(N, m, R)``: the anchor may learn the box. Each test splits into one on columns and one on rows."""
        per_level = []
        for level, (low, high) in zip(anchors.levels, self.ranges, strict=True):
            allowed, reaches = [], []
            for axis, count in enumerate((level.width, level.height)):
                lines = (torch.arange(count, device=boxes.device) + level.offset) * level.stride
                before, after = lines - boxes[..., axis, None], boxes[..., axis + 2, None] - lines  # (N, m, count)
                fits = (before.minimum(after) > self.margin) & (before.maximum(after) <= high)
                if self.center_radius is not None:
                    fits &= (lines - centers(boxes)[..., axis, None]).abs() < self.center_radius * level.stride
                allowed.append(fits)
                reaches.append(before.maximum(after) >= low)
            (in_columns, in_rows), (wide, tall) = allowed, reaches
            cells = in_rows[..., None] & in_columns[..., None, :] & (tall[..., None] | wide[..., None, :])
            per_level.append(cells.flatten(2))
        return torch.cat(per_level, 2)[..., None].expand(-1, -1, -1, anchors.per_cell).flatten(2)
