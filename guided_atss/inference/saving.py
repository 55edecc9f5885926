"""The pictures, videos and crops of ``predict``."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial

import numpy as np

from ..evaluation.drawing import draw_detections, draw_guidance, save_jpeg
from ..utils.outputs import OutputFolder
from .result import Prediction
from .sources import Source, distinct_names
from .streaming import budget
from .video import VideoFrame, VideoWriter

CROPS = "crops"


class PictureSaver:
    """``draw`` may run on threads. ``film`` then takes a video's frames in order."""

    def __init__(
        self, folder: OutputFolder, pictures: bool, show_anchors: bool, full_size: bool, classes: Sequence[str]
    ) -> None:
        self.folder, self.pictures, self.show_anchors, self.full_size = folder, pictures, show_anchors, full_size
        # The suffix is there to be taken off, so that a dot in a class name stays.
        folders = distinct_names(re.sub(r"[^\w .+-]|^[ .]|[ .]$", "_", name) + ".x" for name in classes)
        self._crop_folders = dict(zip(classes, folders, strict=True))
        self._writers: list[VideoWriter] = []
        self._staged = ExitStack()

    def picture_names(self, source: Source) -> list[str]:
        kinds = [False, True] if self.show_anchors else [False]
        return [source.picture_name(anchors) for anchors in kinds] if self.pictures else []

    def name_crops(self, source: Source, rows: Iterable[dict]) -> None:
        """Gives each row the name of its "crop"."""
        for number, row in enumerate(rows, 1):
            ending = f"frame{row['frame']:06}-{number}" if "frame" in row else number
            row["crop"] = os.path.join(CROPS, self._crop_folders[row["category_name"]], f"{source.name}_{ending}.jpg")

    def draw(
        self, source: Source, result: Prediction, rows: Sequence[dict], decoded: np.ndarray | None, reduction: int
    ) -> list[np.ndarray]:
        """Saves the rows' crops and an image's pictures. A video's pictures are returned.

        The detections are drawn on the picture as it was ``decoded`` for the model, which is done again if need be.
        """
        cropped, found = [row for row in rows if "crop" in row], result.found
        if not (self.pictures or cropped):
            return []
        with budget.holding(result.picture.area):
            read, drawn = cache(partial(result.picture.rgb, result.info.pixel_rule)), []

            def whole() -> np.ndarray:
                return decoded if decoded is not None and decoded.shape[:2] == found.image_size else read(1)

            for row in cropped:
                x, y, width, height = row["bbox"]
                self._save(row["crop"], whole()[int(y) : math.ceil(y + height), int(x) : math.ceil(x + width)])
            if self.pictures:
                photo = whole() if self.full_size else read(reduction) if decoded is None else decoded
                found = replace(found, boxes=found.boxes * (len(photo) / found.image_size[0]))
                drawn.append(draw_detections(photo, found, result.info.output_classes))
                del photo
            if self.show_anchors:
                drawn.append(draw_guidance(whole(), found.output()["guidance"]))
            read.cache_clear()
            if result.picture.frame is not None:
                return drawn
            for name in self.picture_names(source):
                self._save(name, drawn.pop(0))
            return []

    def film(self, source: Source, frame: VideoFrame, frame_rate: Fraction, drawn: Sequence[np.ndarray]) -> None:
        if not self._writers:
            for name in self.picture_names(source):
                self._writers.append(VideoWriter(self._staged.enter_context(self.folder.stage(name)), frame_rate))
        for writer, picture in zip(self._writers, drawn, strict=True):
            writer.write(picture, frame.time, frame.duration)

    def finish_video(self) -> None:
        """Puts the open videos in their places. If one fails, none is."""
        writers, self._writers = self._writers, []
        with self._staged, ExitStack() as closing:
            for writer in writers:
                closing.callback(writer.close)

    def discard_video(self) -> None:
        self._staged.callback(_abandon)  # runs first, so the staged files see a failure
        with suppress(Exception):
            self.finish_video()

    def _save(self, name: str, picture: np.ndarray) -> None:
        with self.folder.open(name) as file:
            save_jpeg(picture, file)


def _abandon() -> None:
    raise RuntimeError("the video is not wanted")
