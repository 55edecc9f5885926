"""Large photos in overlapping tiles, with each object reported once across the seams.

A view is a tile or the whole photo, as x0, y0, x1, y1 in the photo's pixels. V views, D detections.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou

from ..checkpoint.spec import ModelSpec
from ..config.settings import MAX_SIZE
from ..data.inputs import to_device
from ..utils.errors import UserError

if TYPE_CHECKING:
    from .runner import InferenceRunner

OVERLAP = 0.25  # the least, as a share of a tile's shorter side. An object up to this size is whole in some tile.
LARGE = 0.75  # of that side: the whole photo's pass reports only longer objects, since it sees the others badly
EDGE = 0.02  # of that side: a box that comes this close to a seam is taken to be cut by it
SAME_OBJECT_IOU = 0.5
MAX_ASPECT = 16 / 9
MAX_TILES = 10_000


class View(NamedTuple):
    window: tuple[int, int, int, int]
    found: Instances  # on the CPU, in the window's own pixels


def check_tile(tile: int, spec: ModelSpec) -> None:
    if not (type(tile) is int and 32 <= tile <= MAX_SIZE):
        raise UserError(f"The tile is {tile!r}. Give its shorter side in pixels of the photo, 32 to {MAX_SIZE}.")
    if spec.needs_proposals or spec.only_proposes or (spec.model.get("roi_heads") or {}).get("mask_head"):
        raise UserError("Tiles are for detectors of boxes, not Fast or Mask R-CNN or a proposal network. Use --size.")


def detect_in_tiles(runner: "InferenceRunner", photo: np.ndarray, tile: int) -> tuple[Instances, list[View]]:
    """The detections in an RGB photo, and the views that they come from. A tile's shorter side becomes the model's."""
    preprocessor, (height, width) = runner.spec.preprocessor, photo.shape[:2]
    whole = 0, 0, width, height
    tiles = tile_windows(height, width, tile, aspect=preprocessor.max_size / preprocessor.size)
    windows = [whole] if tiles == [whole] else [whole, *tiles]
    zoom = preprocessor.size / tile
    sizes = [(max(1, round((y1 - y0) * zoom)), max(1, round((x1 - x0) * zoom))) for x0, y0, x1, y1 in windows]
    sizes[0] = preprocessor.input_size(height, width)

    found: dict[int, Instances] = {}
    for batch in runner.batches(sizes):
        inputs = []
        for position in batch:
            x0, y0, x1, y1 = windows[position]
            inputs.append(preprocessor(photo[y0:y1, x0:x1], sizes[position]))
        outputs = runner(to_device(inputs, runner.runtime.device))
        found.update(zip(batch, (output["instances"].to("cpu") for output in outputs), strict=True))
    views = [View(window, found[position]) for position, window in enumerate(windows)]
    merged = merge_views(views[0], views[1:], tile) if len(views) > 1 else found[0]
    return merged.to(runner.runtime.device), views


def tile_windows(height: int, width: int, tile: int, aspect: float) -> list[tuple[int, int, int, int]]:
    """Evenly spread tiles of one size, which lie as the photo does. One, if it is enough."""
    longer = round(tile * min(max(aspect, 1), MAX_ASPECT))
    rows, columns = (tile, longer) if width >= height else (longer, tile)
    rows, columns = min(rows, height), min(columns, width)
    tops, lefts = _starts(height, rows, OVERLAP * tile), _starts(width, columns, OVERLAP * tile)
    if len(tops) * len(lefts) > MAX_TILES:
        raise UserError(f"A photo of {width}x{height} would have over {MAX_TILES:,} tiles. Give a larger --tile.")
    return [(left, top, left + columns, top + rows) for top in tops for left in lefts]


def merge_views(whole: View, tiles: Sequence[View], tile: int) -> Instances:
    """One detection for each object, best first.

    Detections of one class in two views show one object if they coincide where both views see. The object gets their
    best score, and the best box that no seam cuts; if there is none, the box round all its pieces.
    """
    windows = np.array([view.window for view in (whole, *tiles)], np.float32)  # (V, 4)
    parts, neighbours = [], []
    for index, view in enumerate((whole, *tiles)):
        meets = (windows[:, :2] < windows[index, 2:]).all(1) & (windows[:, 2:] > windows[index, :2]).all(1)
        meets[index] = False
        neighbours.append(np.flatnonzero(meets))
        boxes = view.found.pred_boxes.tensor.numpy() + np.tile(windows[index, :2], 2)
        cut = _cut_sides(boxes, windows[index], windows[0], EDGE * tile)
        if index == 0:
            kept = (boxes[:, 2:] - boxes[:, :2]).max(1) > LARGE * tile
        else:
            others = windows[neighbours[index][1:]]
            kept = ~_seen_better(boxes, cut, others, windows[index], windows[0], EDGE * tile)
        scores, classes = view.found.scores.float().numpy(), view.found.pred_classes.numpy()
        parts.append((boxes[kept], scores[kept], classes[kept], cut[kept].any(1), np.full(kept.sum(), index)))
    boxes, scores, classes, is_cut, views = map(np.concatenate, zip(*parts, strict=True))  # (D, ...)

    starts = np.searchsorted(views, np.arange(len(windows) + 1))
    matches = _matches(boxes, classes, starts, windows, neighbours)
    leaders, merged = [], []
    for group in _groups(scores, is_cut, views, matches):
        uncut = [member for member in group if not is_cut[member]]
        around = [*boxes[group, :2].min(0), *boxes[group, 2:].max(0)]
        leaders.append(group[0])
        merged.append(boxes[max(uncut, key=scores.__getitem__)] if uncut else around)
    return Instances(
        whole.found.image_size,
        pred_boxes=Boxes(torch.from_numpy(np.array(merged, np.float32).reshape(-1, 4))),
        scores=torch.from_numpy(scores[leaders]),
        pred_classes=torch.from_numpy(classes[leaders]),
    )


def _starts(length: int, side: int, overlap: float) -> list[int]:
    steps = math.ceil((length - side) / (side - overlap)) if length > side else 0
    return np.linspace(0, length - side, steps + 1).round().astype(int).tolist()


def _cut_sides(boxes: np.ndarray, window: np.ndarray, photo: np.ndarray, margin: float) -> np.ndarray:
    """(D, 4): whether each side reaches a side of the window that is not the photo's own."""
    inward = np.array([1, 1, -1, -1])
    return ((boxes - window) * inward < margin) & (window != photo)


def _seen_better(
    boxes: np.ndarray, cut: np.ndarray, others: np.ndarray, window: np.ndarray, photo: np.ndarray, margin: float
) -> np.ndarray:
    """(D,): whether another tile holds all of a cut box and more of its object. The piece is then only a risk."""
    better = np.zeros(len(boxes), bool)
    for other in others:
        cut_there = _cut_sides(boxes, other, photo, margin)
        no_worse = ~cut_there | (cut & (other == window))
        better |= no_worse.all(1) & (cut & ~cut_there).any(1)
    return better


def _matches(
    boxes: np.ndarray, classes: np.ndarray, starts: np.ndarray, windows: np.ndarray, neighbours: list[np.ndarray]
) -> dict[int, list[int]]:
    """For each detection, those of other views that coincide with it, the closest first."""
    found = defaultdict(list)
    for one, others in enumerate(neighbours):
        for other in others[others > one]:
            ours, theirs = slice(*starts[one : one + 2]), slice(*starts[other : other + 2])
            low = np.tile(np.maximum(windows[one, :2], windows[other, :2]), 2)
            high = np.tile(np.minimum(windows[one, 2:], windows[other, 2:]), 2)
            iou = pairwise_iou(*(Boxes(torch.from_numpy(boxes[part].clip(low, high))) for part in (ours, theirs)))
            same = (iou.numpy() > SAME_OBJECT_IOU) & (classes[ours, None] == classes[theirs])
            for row, column in np.argwhere(same).tolist():
                closeness = float(iou[row, column])
                found[ours.start + row].append((closeness, theirs.start + column))
                found[theirs.start + column].append((closeness, ours.start + row))
    return {index: [other for _, other in sorted(pairs, reverse=True)] for index, pairs in found.items()}


def _groups(
    scores: np.ndarray, is_cut: np.ndarray, views: np.ndarray, matches: dict[int, list[int]]
) -> list[list[int]]:
    """The best free detection gathers one from each other view. Cut pieces gather further, to span several seams."""
    taken, groups = np.zeros(len(scores), bool), []
    for leader in np.argsort(-scores, kind="stable").tolist():
        if taken[leader]:
            continue
        taken[leader], group, seen = True, [leader], {views[leader]}
        for member in group:  # which grows meanwhile
            if member == leader or is_cut[member] or views[member] == 0:
                for other in matches.get(member, []):
                    if not taken[other] and views[other] not in seen:
                        taken[other] = True
                        seen.add(views[other])
                        group.append(other)
        groups.append(group)
    return groups
