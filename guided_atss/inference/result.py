"""What a ``Predictor`` gives for one picture."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.structures import Instances
from PIL import Image

from ..checkpoint.spec import ModelSpec
from ..evaluation.coco import result_rows
from ..evaluation.drawing import draw_detections
from ..evaluation.objects import PROPOSAL_CATEGORY_ID, PROPOSAL_CLASS, as_detections, found_key
from .pictures import Picture, PictureLike

NOTEBOOK_SIDE = 1280


class Result(dict[str, Any]):
    """Detectron2's dict of outputs, which also knows its picture and the names of its classes.

    Attributes:
        at_limit: the model reported as many detections as it may, so the picture may hold more.
    """

    at_limit = False

    def __init__(self, output: dict[str, Any], picture: Picture, spec: ModelSpec) -> None:
        super().__init__(output)
        self.picture, self._pixel_rule = picture, spec.pixel_rule
        self.classes: Sequence[str] = [PROPOSAL_CLASS]
        self._category_ids: Sequence[int | str] = [PROPOSAL_CATEGORY_ID]
        if "instances" in output:
            self.classes, self._category_ids = spec.classes, spec.category_ids

    @property
    def file_name(self) -> str | None:
        return self.picture.file_name

    @property
    def frame(self) -> int | None:
        return self.picture.frame

    @property
    def time(self) -> float | None:
        return self.picture.time

    @property
    def detections(self) -> Instances:
        """``self["instances"]``, or a proposal network's proposals in that form."""
        return as_detections(self)

    @property
    def names(self) -> list[str]:
        """The class of each detection."""
        return [self.classes[index] for index in self.detections.pred_classes.tolist()]

    @property
    def counts(self) -> Counter[str]:
        """The number of detections by class, which is 0 for a class that has none."""
        return Counter(self.names)

    def rows(self) -> list[dict[str, Any]]:
        """The detections as plain values: the rows of ``predictions.json``, without ``image_id``."""
        rows, place = result_rows(self.detections, 0, self.classes, self._category_ids), self.picture.place
        for row in rows:
            del row["image_id"]
            row.update(place)
        return rows

    def pixels(self) -> np.ndarray:
        """The picture in RGB, as the model saw it before any resizing."""
        return self.picture.rgb(self._pixel_rule)

    def draw(self, picture: PictureLike | None = None) -> Image.Image:
        """The detections over the result's own picture, or over the one given."""
        pixels = self.pixels() if picture is None else Picture.of(picture).rgb(self._pixel_rule)
        return Image.fromarray(draw_detections(pixels, self[found_key(self)], self.classes))

    def _repr_jpeg_(self) -> bytes | None:
        """What a notebook shows."""
        if self.picture.content is None:
            return None
        drawn, file = self.draw(), io.BytesIO()
        drawn.thumbnail((NOTEBOOK_SIDE, NOTEBOOK_SIDE))
        drawn.save(file, "JPEG", quality=90)
        return file.getvalue()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"picture": self.picture.without_pixels()}
