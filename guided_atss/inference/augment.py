"""Test-time augmentation: mirrored and rescaled passes, merged by the soft voting of ATSS's multi-scale test."""

from collections.abc import Sequence

import numpy as np

from ..config.passes import DEFAULT_PASSES, Pass, read_passes, unflipped
from ..config.settings import MAX_SIZE
from ..data.flips import sided_class
from ..data.images import input_size
from ..evaluation.detections import Detections, pairwise_iou
from ..utils.console import logger
from ..utils.errors import UserError
from ..utils.text import printable
from .base import Input, Runner, Size, Wrapper

VOTE_IOU = 0.66
MIN_SCORE = 0.05  # of a member that survives beside its group
MAX_DETECTIONS = 1000  # COCO counts 100 for each class, so more than a pass's 100 in all still raise AP


class AugmentedRunner(Wrapper):
    """Makes the model's ``test_passes`` over each image."""

    keeps_photos = True

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        info = self.info
        if info.needs_proposals or info.only_proposes or info.has_masks:
            raise UserError("--augment is for detectors of boxes, not Fast or Mask R-CNN or a proposal network.")
        entries = info.test_passes or DEFAULT_PASSES
        if name := sided_class(info.classes, "horizontal"):
            logger.info(f"No pass is flipped, since a flipped '{printable(name)}' would be another class.")
            entries = unflipped(entries)
        self.passes = read_passes(entries)

    def prepare(self, rgb: np.ndarray, size: Size | None = None) -> Input:
        return {"photo": rgb, "size": size}

    def detect(self, inputs: Sequence[Input], guidance: bool = False) -> list[Detections]:
        if guidance:
            raise UserError("Guided anchors are shown for one pass. Leave out --augment or --show-anchors.")
        by_pass = [self._detect(inputs, one) for one in self.passes]
        limit = max(MAX_DETECTIONS, self.info.max_detections)
        return [_merged(found, limit) for found in zip(*by_pass, strict=True)]

    def _detect(self, inputs: Sequence[Input], one: Pass) -> list[Detections]:
        sizes = [self._size(item, one) for item in inputs]
        photos = [item["photo"][:, ::-1] if one.flip else item["photo"] for item in inputs]
        found = self.runner.detect(list(map(self.runner.prepare, photos, sizes)))
        return [_brought_back(own, size, one) for own, size in zip(found, sizes, strict=True)]

    def _size(self, item: Input, one: Pass) -> Size:
        if item["size"] is not None:  # a tile
            height, width = (min(MAX_SIZE, max(1, round(side * one.scale))) for side in item["size"])
            return height, width
        cap = min(MAX_SIZE, round(self.info.max_size * (one.cap or one.scale)))
        height, width = item["photo"].shape[:2]
        return input_size(height, width, round(self.info.size * one.scale), cap)


def _brought_back(found: Detections, size: Size, one: Pass) -> Detections:
    """Those in the pass's range, in the photo as it stands."""
    (height, width), boxes = found.image_size, found.boxes
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1) * (size[0] * size[1] / (height * width)))
    if one.flip:
        boxes = np.stack([width - boxes[:, 2], boxes[:, 1], width - boxes[:, 0], boxes[:, 3]], 1)
    in_range = (one.over < sides) & (sides < one.under)
    return Detections(boxes, found.scores, found.classes, found.image_size, found.cutoff)[in_range]


def _merged(passes: Sequence[Detections], limit: int) -> Detections:
    pooled = (np.concatenate([getattr(found, name) for found in passes]) for name in ("boxes", "scores", "classes"))
    voted = Detections(*soft_vote(*pooled), passes[0].image_size, max(found.cutoff for found in passes))
    return voted if len(voted) <= limit else voted[:limit].limited_to(limit)


def soft_vote(boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The merged boxes, scores and classes, best first.

    The best remaining box gathers those of its class that overlap it by ``VOTE_IOU``. The group gives the mean of its
    boxes, weighted by score, with the best score. Each member also survives, with its score times one less its IoU.
    """
    leaders, overlaps = np.arange(len(scores)), np.ones_like(scores)
    order = np.argsort(-scores, kind="stable")
    for label in np.unique(classes):
        remaining = order[classes[order] == label]
        while len(remaining) > 1:
            best, others = remaining[0], remaining[1:]
            (iou,) = pairwise_iou(boxes[best, None], boxes[others])
            joins = iou >= VOTE_IOU
            leaders[others[joins]], overlaps[others[joins]], remaining = best, iou[joins], others[~joins]

    weights = np.maximum(scores, 1e-30, dtype=np.float64)[:, None]
    sums = np.zeros((len(scores), 5))
    np.add.at(sums, leaders, np.hstack([boxes * weights, weights]))
    groups, decayed = np.unique(leaders), scores * (1 - overlaps)
    survivors = np.flatnonzero(decayed >= MIN_SCORE)
    boxes = np.concatenate([sums[groups, :4] / sums[groups, 4:], boxes[survivors]], dtype=np.float32)
    scores, classes = np.r_[scores[groups], decayed[survivors]], np.r_[classes[groups], classes[survivors]]
    order = np.argsort(-scores, kind="stable")
    return boxes[order], scores[order], classes[order]
