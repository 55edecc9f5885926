"""The kernel of ``nms``: one program per image walks the candidates, best first, until it has enough survivors.

A candidate meets only the survivors and its own block, so no matrix of all pairs exists, and dropped ones cost only
their share of the sort.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .nms import DROPPED

BLOCK = 64


@triton.jit
def _fetch(boxes: tl.tensor, groups: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Four sides and a group. What is not live is an empty box, which overlaps nothing."""
    box = boxes + index * 4
    return (
        tl.load(box, live, other=0.0).to(tl.float32),
        tl.load(box + 1, live, other=0.0).to(tl.float32),
        tl.load(box + 2, live, other=0.0).to(tl.float32),
        tl.load(box + 3, live, other=0.0).to(tl.float32),
        tl.load(groups + index, live, other=0),
    )


@triton.jit
def _clashes(a: tl.tuple, b: tl.tuple, iou_threshold: tl.tensor) -> tl.tensor:
    """Whether each box of ``a`` (rows) and each of ``b`` (columns) are too alike for both to stay."""
    width = tl.minimum(a[2][:, None], b[2]) - tl.maximum(a[0][:, None], b[0])
    height = tl.minimum(a[3][:, None], b[3]) - tl.maximum(a[1][:, None], b[1])
    intersection = tl.maximum(width, 0.0) * tl.maximum(height, 0.0)
    union = ((a[2] - a[0]) * (a[3] - a[1]))[:, None] + (b[2] - b[0]) * (b[3] - b[1]) - intersection
    return (tl.div_rn(intersection, union) > iou_threshold) & (a[4][:, None] == b[4])


@triton.jit
def _any_row(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) > 0


@triton.jit(do_not_specialize=["candidates", "limit"])
def _suppress(
    boxes: tl.tensor, groups: tl.tensor, order: tl.tensor, counts: tl.tensor, survivors: tl.tensor,
    candidates: tl.tensor, limit: tl.tensor, iou_threshold: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    image = tl.program_id(0).to(tl.int64)
    boxes += image * candidates * 4
    groups += image * candidates
    order += image * candidates
    survivors += image * limit
    count = tl.load(counts + image)
    lane = tl.arange(0, BLOCK)
    first, found = 0, 0
    while (first < count) & (found < limit):
        live = first + lane < count
        index = tl.load(order + first + lane, live, other=0)
        block = _fetch(boxes, groups, index, live)
        for start in range(0, found, BLOCK):
            filled = start + lane < found
            earlier = _fetch(boxes, groups, tl.load(survivors + start + lane, filled, other=0), filled)
            live &= ~_any_row(_clashes(earlier, block, iou_threshold))

        # Round k settles the block's k-th box at the latest, and the greedy result is the only fixed point.
        beats = _clashes(block, block, iou_threshold) & (lane[:, None] < lane)
        kept, changes = live, 1
        while changes > 0:
            unbeaten = live & ~_any_row(beats & kept[:, None])
            changes = tl.sum((unbeaten != kept).to(tl.int32))
            kept = unbeaten

        place = found + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(survivors + place, index, kept & (place < limit))
        tl.debug_barrier()  # other threads read these survivors next
        found += tl.sum(kept.to(tl.int32))
        first += BLOCK


def nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, limit: int) -> Tensor:
    """See ``nms.nms``."""
    live = scores >= 0
    order = scores.where(live, DROPPED).argsort(dim=1, descending=True, stable=True)  # NaN would come first
    survivors = groups.new_full((len(boxes), limit), -1)
    tensors = [tensor.contiguous() for tensor in (boxes, groups, order, live.sum(1))]
    with torch.cuda.device_of(boxes):
        _suppress[(len(boxes),)](*tensors, survivors, scores.shape[1], limit, iou_threshold, BLOCK=BLOCK, num_warps=8)
    return survivors
