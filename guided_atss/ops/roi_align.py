"""RoIAlign as weighted sums of whole cells, which a CPU does far faster than torchvision's loop over channels."""

import torch
from torch import Tensor
from torch.nn import functional as F


def roi_align(cells: Tensor, boxes: Tensor, maps: Tensor, bins: tuple[int, int]) -> Tensor:
    """Equal to torchvision's with ``aligned=True`` and an adaptive sampling ratio, for boxes on many maps at once.

    Args:
        cells: ``(P, C)``, all maps one after another.
        boxes: ``(S, 4)``, each in cells of its map.
        maps: ``(S, 3)``: the first cell, the height and the width of each box's map.
        bins: the height and width of the result, ``(S, C, *bins)``.
    """
    (x1, y1, x2, y2), (start, height, width) = boxes.unbind(1), maps.unbind(1)
    first_row, rows, row_weights = _along_axis(y1, y2, height, bins[0])
    first_column, columns, column_weights = _along_axis(x1, x2, width, bins[1])

    # Each bin reads a small rectangle of cells. List them all, bin by bin.
    counts = (rows[:, :, None] * columns[:, None]).flatten()
    offsets, owner = counts.cumsum(0) - counts, torch.repeat_interleave(counts)
    box, by_row = owner // (bins[0] * bins[1]), owner // bins[1]
    by_column = box * bins[1] + owner % bins[1]
    place, span = torch.arange(len(owner), device=owner.device) - offsets[owner], columns.take(by_column)
    down, across = place // span, place % span
    index = (start[:, None] + first_row * width[:, None]).take(by_row) + down * width[box]
    index += first_column.take(by_column) + across
    weights = row_weights.take(by_row * row_weights.shape[2] + down)
    weights *= column_weights.take(by_column * column_weights.shape[2] + across)

    pooled = F.embedding_bag(index, cells, offsets, mode="sum", per_sample_weights=weights.to(cells.dtype))
    return pooled.view(len(boxes), *bins, cells.shape[1]).permute(0, 3, 1, 2)


def _along_axis(low: Tensor, high: Tensor, size: Tensor, bins: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each bin ``(S, bins)``: the first cell it reads, how many, and their weights ``(S, bins, most)``."""
    low, step, size = (low - 0.5)[:, None, None], ((high - low) / bins)[:, None, None], size[:, None, None]
    samples = step.ceil()
    sample = torch.arange(max(1, int(samples.max())), device=low.device)
    position = low + step * (torch.arange(bins, device=low.device)[:, None] + (sample + 0.5) / samples.clamp(min=1))
    counted = (sample < samples) & (position >= -1) & (position <= size)

    position = position.clamp(min=0).minimum(size - 1)
    before = position.long()
    after, fraction, first = (before + 1).minimum(size - 1), position - before, before[..., :1]
    share = counted / samples.clamp(min=1)
    weights = position.new_zeros(*position.shape[:2], len(sample) + 2)  # samples lie at most a cell apart
    weights.scatter_add_(2, before - first, share * (1 - fraction)).scatter_add_(2, after - first, share * fraction)
    return first[..., 0], ((after - first + 1) * counted).amax(2), weights
