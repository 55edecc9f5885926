"""Large photos in overlapping tiles, with each object reported once across the seams.

A view is a tile or the whole photo, as x0, y0, x1, y1 in the photo's pixels. V views, D detections.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..checkpoint.info import ModelInfo
from ..config.settings import MAX_SIZE
from ..data.tiles import LARGE, OVERLAP, Window, tile_windows
from ..data.views import Tiling
from ..evaluation.detections import Detections, pairwise_iou
from ..utils.errors import UserError
from .base import Input, Runner, Size, Wrapper
from .streaming import MAX_BATCH

EDGE = 0.02  # of a tile's shorter side: a box that comes this close to a seam is taken to be cut by it
SAME_OBJECT_IOU = 0.5
WORTH_A_TILE = 0.3  # the score from which an object that seams cut gets a tile of its own


class View(NamedTuple):
    window: Window
    found: Detections  # in the window's own pixels


def check_tile(tile: int, info: ModelInfo) -> None:
    if not (type(tile) is int and 32 <= tile <= MAX_SIZE):
        raise UserError(f"The tile is {tile!r}. Give its shorter side in pixels of the photo, 32 to {MAX_SIZE}.")
    if info.needs_proposals or info.only_proposes or info.has_masks:
        raise UserError(
            "Tiles are for detectors of boxes, not Fast or Mask R-CNN or a proposal network. Use --size, with --tile 0."
        )


class TiledRunner(Wrapper):
    """A tile's shorter side, ``tile`` pixels of the photo, becomes the model's."""

    keeps_photos = True

    def __init__(self, runner: Runner, tile: int) -> None:
        check_tile(tile, runner.info)
        super().__init__(runner)
        self.tile = tile

    def prepare(self, rgb: np.ndarray, size: Size | None = None) -> Input:
        return {"photo": rgb, "size": size}

    def detect(self, inputs: Sequence[Input], guidance: bool = False) -> list[Detections]:
        if guidance:
            raise UserError("Guided anchors are shown for a whole photo. Give --tile 0, or leave out --show-anchors.")
        return [self._detect(item["photo"], item["size"]) for item in inputs]

    def detection_limit(self, records: Sequence[dict]) -> int:
        return Tiling(self.tile, self.info.size, self.info.max_size).photo_limit(records, self.info.max_detections)

    def _detect(self, photo: np.ndarray, size: Size | None) -> Detections:
        info, (height, width) = self.info, photo.shape[:2]
        (found,) = self.runner.detect([self.runner.prepare(photo, size)])
        windows = tile_windows(height, width, self.tile, info.max_size / info.size, self.runner.fixed_size)
        if len(windows) == 1:
            return found
        whole, tiles = View((0, 0, width, height), found), self._views(photo, windows)
        merged = merge_views(whole, tiles, self.tile)
        if further := windows_on_cut_objects(merged, windows, self.tile):
            merged = merge_views(whole, tiles + self._views(photo, further), self.tile)
        return merged

    def _views(self, photo: np.ndarray, windows: Sequence[Window]) -> list[View]:
        zoom, found = self.info.size / self.tile, []
        for start in range(0, len(windows), MAX_BATCH):
            pieces = [photo[y0:y1, x0:x1] for x0, y0, x1, y1 in windows[start : start + MAX_BATCH]]
            rows, columns = (max(1, round(side * zoom)) for side in pieces[0].shape[:2])
            found += self.runner.detect([self.runner.prepare(piece, (rows, columns)) for piece in pieces])
        return list(map(View, windows, found))


def windows_on_cut_objects(found: Detections, windows: Sequence[Window], tile: int) -> list[Window]:
    """A further tile on each object that would fit in one, but that no tile holds whole: pieces make a poor box.

    The best objects come first, and they add at most half to the work.
    """
    photo, seen = np.array([0, 0, *found.image_size[::-1]]), np.array(windows)
    sides, sizes = seen[0, 2:] - seen[0, :2], found.boxes[:, 2:] - found.boxes[:, :2]
    fits = (sizes < sides - 2 * EDGE * tile).all(1) & (sizes.max(1) > (OVERLAP - 2 * EDGE) * tile)
    further: list[Window] = []
    for box in found.boxes[fits & (found.scores >= WORTH_A_TILE)]:
        if 2 * len(further) < len(windows) and _cut_sides(box, seen, photo, EDGE * tile).any(1).all():
            corner = ((box[:2] + box[2:] - sides) / 2).round().clip(0, photo[2:] - sides).astype(int)
            further.append(tuple(np.concatenate([corner, corner + sides]).tolist()))
            seen = np.vstack([seen, further[-1]])
    return further


def merge_views(whole: View, tiles: Sequence[View], tile: int) -> Detections:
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
        boxes = view.found.boxes + np.tile(windows[index, :2], 2)
        cut = _cut_sides(boxes, windows[index], windows[0], EDGE * tile)
        if index == 0:
            kept = (boxes[:, 2:] - boxes[:, :2]).max(1) > LARGE * tile
        else:
            others = windows[neighbours[index][1:]]
            kept = ~_seen_better(boxes, cut, others, windows[index], windows[0], EDGE * tile)
        scores, classes = view.found.scores, view.found.classes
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
    merged_boxes, cutoff = np.array(merged, np.float32).reshape(-1, 4), max(view.found.cutoff for view in tiles)
    return Detections(merged_boxes, scores[leaders], classes[leaders], whole.found.image_size, cutoff)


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
            iou = pairwise_iou(boxes[ours].clip(low, high), boxes[theirs].clip(low, high))
            same = (iou > SAME_OBJECT_IOU) & (classes[ours, None] == classes[theirs])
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
