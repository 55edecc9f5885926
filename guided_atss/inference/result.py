"""What a ``Predictor`` gives for one picture."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from ..checkpoint.info import ModelInfo
from ..evaluation.detections import Detections, Row
from ..evaluation.drawing import draw_detections
from .pictures import Picture, PictureLike

if TYPE_CHECKING:
    from detectron2.structures import Instances

NOTEBOOK_SIDE = 1280


@dataclass
class Prediction:
    """A ``Result`` without PyTorch, as the commands use it."""

    found: Detections
    picture: Picture
    info: ModelInfo
    at_limit: bool = False

    def rows(self) -> list[Row]:
        place = self.picture.place
        return [row | place for row in self.found.rows(self.info.output_classes, self.info.output_ids)]


class Result(dict[str, Any]):
    """Detectron2's dict of outputs, which also knows its picture and the names of its classes.

    Attributes:
        at_limit: the model reported as many detections as it may, so the picture may hold more.
    """

    def __init__(self, prediction: Prediction) -> None:
        super().__init__(prediction.found.output())
        self.picture, self._info, self.at_limit = prediction.picture, prediction.info, prediction.at_limit
        self.classes: Sequence[str] = self._info.output_classes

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
    def detections(self) -> "Instances":
        """``self["instances"]``, or a proposal network's proposals in that form."""
        from ..evaluation.objects import as_detections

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
        return Prediction(Detections.of(self), self.picture, self._info).rows()

    def pixels(self) -> np.ndarray:
        """The picture in RGB, as the model saw it before any resizing."""
        return self.picture.rgb(self._info.pixel_rule)

    def draw(self, picture: PictureLike | None = None) -> Image.Image:
        """The detections over the result's own picture, or over the one given."""
        pixels = self.pixels() if picture is None else Picture.of(picture).rgb(self._info.pixel_rule)
        return Image.fromarray(draw_detections(pixels, Detections.of(self), self.classes))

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
