"""Mosaics: an image made of crops of four, so that a model meets each object in many places and surroundings.

The crops come from the image's own batch, so no further photo is decoded. They keep their scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from .inputs import Input, resize
from .mapper import MIN_VISIBLE

MOSAIC_UNTIL = 0.8  # of the run; its end has whole photos, as prediction does
CUT_RANGE = 0.3, 0.7  # of each side


@dataclass(frozen=True)
class MosaicSchedule:
    """For a run of ``steps``, in which an image is a mosaic by a chance of ``share``."""

    share: float
    steps: int

    def share_at(self, step: int) -> float:
        return self.share if step < MOSAIC_UNTIL * self.steps else 0.0


def with_mosaics(batch: Sequence[Input], share: float, rng: np.random.Generator) -> list[Input]:
    """The batch, with each image a mosaic by a chance of ``share``. One with masks or proposals stays as it is."""
    chosen = rng.random(len(batch)) < share
    if not chosen.any() or any("proposals" in item or item["instances"].has("gt_masks") for item in batch):
        return list(batch)
    sized = [item | {"image": resize(item["image"], item["input_size"])} for item in batch]
    return [
        _mosaic(sized[index], sized[:index] + sized[index + 1 :], rng) if chosen[index] else item
        for index, item in enumerate(batch)
    ]


def _mosaic(own: Input, others: list[Input], rng: np.random.Generator) -> Input:
    """The first part is a crop of ``own``, and so is any part that no unused image is large enough for."""
    size = height, width = own["input_size"]
    x, y = (round(side * rng.uniform(*CUT_RANGE)) for side in (width, height))
    unused = [own, *(others[index] for index in rng.permutation(len(others)))]
    canvas, parts = torch.empty_like(own["image"]), []
    for x0, y0, x1, y1 in (0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height):
        rows, columns = y1 - y0, x1 - x0
        fitting = (item for item in unused if item["input_size"][0] >= rows and item["input_size"][1] >= columns)
        source = next(fitting, own)
        unused = [item for item in unused if item is not source]
        top, left = rng.integers(0, np.subtract(source["input_size"], (rows, columns)), endpoint=True).tolist()
        canvas[:, y0:y1, x0:x1] = source["image"][:, top : top + rows, left : left + columns]
        parts.append(_moved_targets(source, (x0 - left, y0 - top), (x0, y0, x1, y1)))
    boxes, classes, ignored = map(torch.cat, zip(*parts, strict=True))
    instances = Instances(size, gt_boxes=Boxes(boxes), gt_classes=classes)
    return own | {"image": canvas, "instances": instances, "crowd_boxes": ignored}


def _moved_targets(item: Input, shift: tuple[int, int], window: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The boxes, classes and ignored boxes that show through the window once the image is shifted."""

    def moved(corners: Tensor) -> Boxes:
        low, high = corners.new_tensor([window[:2] * 2, window[2:] * 2])
        return Boxes((corners + corners.new_tensor(shift * 2)).clamp(low, high))

    whole = item["instances"].gt_boxes
    boxes, crowds = moved(whole.tensor), moved(item["crowd_boxes"])
    kept = boxes.nonempty() & (boxes.area() >= MIN_VISIBLE * whole.area())
    ignored = Boxes.cat([boxes[~kept], crowds])
    return boxes.tensor[kept], item["instances"].gt_classes[kept], ignored.tensor[ignored.nonempty()]
