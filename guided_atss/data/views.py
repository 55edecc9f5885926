"""Training on tiles: which views of each photo an epoch holds, and a view as a record of its own."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import compress

import numpy as np

from .images import resize_scale
from .tiles import LARGE, Window, tile_shape, tile_windows

FINEST_STRIDE = 8  # A box thinner than this can fall between the anchor centres of every level.
BACKGROUND_SHARE = 1 / 3  # tiles from anywhere in a photo, for each that is placed on an object


class View(Enum):
    PLAIN = auto()  # a photo that needs no tiles
    WHOLE = auto()  # a large photo, shrunk as for the pass that finds its large objects
    ON_OBJECT = auto()
    ANYWHERE = auto()


@dataclass(frozen=True)
class Tiling:
    """``tile`` pixels of a photo become ``size`` of the input. With no ``tile``, every photo is seen as it is."""

    tile: int | None = None
    size: int = 1
    max_size: int = 1

    def cuts(self, record: dict) -> bool:
        """Whether the photo is larger than a tile."""
        return self._shape(record) != (record["height"], record["width"])

    def scale(self, record: dict) -> float:
        """From the photo's pixels to the input's."""
        if self.tile and self.cuts(record):
            return self.size / self.tile
        return resize_scale(record["height"], record["width"], self.size, self.max_size)

    def passes(self, record: dict) -> int:
        """How many inputs predicting on the photo takes."""
        return 1 + len(self._windows(record)) if self.cuts(record) else 1

    def most_objects(self, record: dict) -> int:
        """The most that one of those inputs must report."""
        if not self.cuts(record):
            return len(record["annotations"])
        boxes = np.reshape([a["bbox"] for a in record["annotations"]], (-1, 4))
        return max(int(_meet(boxes, window).sum()) for window in self._windows(record))

    def photo_limit(self, records: Iterable[dict], limit: int) -> int:
        """How many detections a photo may get from a model that reports up to ``limit`` for each input."""
        return limit * max(map(self.passes, records), default=1)

    def views(self, record: dict) -> list[View]:
        """An epoch's. They cover a crowded photo once, and of a sparse one its objects and a sample of the rest."""
        if not self.cuts(record):
            return [View.PLAIN]
        rows, columns = self._shape(record)
        total = math.ceil(record["height"] * record["width"] / (rows * columns))
        occupied = len(np.unique(_centres(record) // (columns, rows), axis=0))
        anywhere = math.ceil(max(1, min(occupied, total) * BACKGROUND_SHARE))
        return [View.WHOLE] + [View.ON_OBJECT] * min(occupied, total - anywhere) + [View.ANYWHERE] * anywhere

    def cut(self, record: dict, view: View, rng: np.random.Generator, share: float = 1.0) -> dict:
        """The record for ``Mapper``. A ``share`` under 1 cuts a smaller tile, so small objects keep their size."""
        if view is View.PLAIN:
            return record
        assert self.tile
        if view is View.WHOLE:
            return self._whole(record, self.tile, share)
        photo = np.array([record["width"], record["height"]])
        sides = np.ceil(np.array(self._shape(record)[::-1]) * share).astype(int)
        # Each place along a side is covered alike, the photo's borders too, if tiles that overhang are moved back.
        point = rng.choice(_centres(record)) if view is View.ON_OBJECT else rng.uniform(0, photo)
        corner = (point - rng.uniform(0, sides)).clip(0, photo - sides).round().astype(int)
        window = tuple(np.concatenate([corner, corner + sides]).tolist())
        boxes = np.reshape([a["bbox"] for a in record["annotations"]], (-1, 4))
        inside = list(compress(record["annotations"], _meet(boxes, window)))
        return record | {"window": window, "scale": self.scale(record), "annotations": inside}

    def sample(self, record: dict) -> dict:
        """One view of a photo, the same at each call."""
        view = View.ON_OBJECT if len(_centres(record)) else View.ANYWHERE
        return self.cut(record, view, np.random.default_rng(0)) if self.cuts(record) else record

    def _whole(self, record: dict, tile: int, share: float) -> dict:
        """The objects that are left to the tiles are ignored where they show, and else are background."""
        scale, annotations = share * resize_scale(record["height"], record["width"], self.size, self.max_size), []
        for annotation in record["annotations"]:
            x0, y0, x1, y1 = annotation["bbox"]
            if (side := max(x1 - x0, y1 - y0)) * scale >= FINEST_STRIDE:
                annotations.append(annotation | {"ignored": side < LARGE * tile / 2})
        return record | {"window": (0, 0, record["width"], record["height"]), "annotations": annotations}

    def _windows(self, record: dict) -> list[Window]:
        assert self.tile
        return tile_windows(record["height"], record["width"], self.tile, self.max_size / self.size)

    def _shape(self, record: dict) -> tuple[int, int]:
        photo = record["height"], record["width"]
        return tile_shape(*photo, self.tile, self.max_size / self.size) if self.tile else photo


def _centres(record: dict) -> np.ndarray:
    boxes = np.array([a["bbox"] for a in record["annotations"] if not a.get("iscrowd")], float)
    return boxes.reshape(-1, 2, 2).mean(1)


def _meet(boxes: np.ndarray, window: Window) -> np.ndarray:
    return (boxes[:, :2] < window[2:]).all(1) & (boxes[:, 2:] > window[:2]).all(1)
