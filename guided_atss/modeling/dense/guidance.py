"""What Guided Anchoring predicts, for the rest of a model and for pictures."""

from typing import NamedTuple

from torch import Tensor

from ..anchors import Anchors


class LevelGuidance(NamedTuple):
    """One image's guidance at one level, in pixels of the original image."""

    stride: float
    location: Tensor  # (H, W) probabilities
    anchors: Tensor  # (H, W, 4)
    kept: Tensor  # (H, W)


class Guidance(NamedTuple):
    anchors: Anchors  # with the predicted shapes
    location: Tensor | None  # (N, P) logits
    shapes: Tensor | None  # (N, P, 2) raw dw and dh
    kept: Tensor  # (N, P): passes the location filter

    def of_image(self, image: int, size: tuple[int, int], original: tuple[int, int]) -> list[LevelGuidance]:
        """Where a cell has several anchors, its middle one stands for them."""
        anchors, kept = self.anchors, self.kept[image]
        scale_y, scale_x = original[0] / size[0], original[1] / size[1]
        boxes = anchors.boxes.expand(len(self.kept), -1, -1)[image, anchors.per_cell // 2 :: anchors.per_cell]
        boxes = boxes * boxes.new_tensor([scale_x, scale_y, scale_x, scale_y])
        location = kept.float() if self.location is None else self.location[image].sigmoid()
        levels = []
        for level in anchors.levels:
            cells, shape = slice(level.start, level.start + level.height * level.width), (level.height, level.width)
            maps = (values[cells].unflatten(0, shape) for values in (location, boxes, kept.clone()))
            levels.append(LevelGuidance(level.stride * scale_x, *maps))
        return levels
