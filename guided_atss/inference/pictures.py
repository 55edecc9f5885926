"""All that a ``Predictor`` takes for a picture, and the way from each to RGB pixels."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import Image

from ..checkpoint.info import ModelInfo
from ..data.images import read_header, read_image
from ..utils.errors import UserError
from .video import VIDEO_SUFFIXES, VideoFrame, VideoReader

PictureLike = str | os.PathLike | bytes | BinaryIO | Image.Image | np.ndarray
OVERSAMPLING = 2  # decoded pixels for each of the model's, along a side
LEAST_DECODED_SIDE = 960  # the longer, which is also that of a drawn picture


@dataclass
class Picture:
    """An image, or one frame of a video or a camera. It can be read again, so its pixels need not be kept."""

    content: str | bytes | Image.Image | np.ndarray | VideoFrame | None
    file_name: str | None = None
    frame: int | None = None
    time: float | None = None  # in seconds from the first frame

    @classmethod
    def of(cls, given: "PictureLike | Picture") -> "Picture":
        if isinstance(given, Picture):
            return given
        if isinstance(given, str | os.PathLike):
            path = os.fspath(given)
            if os.path.isdir(path) or is_video(path):
                kind = "a folder" if os.path.isdir(path) else "a video"
                raise UserError(f"{path} is {kind}, not one image. Loop over predictor.stream({path!r}).")
            return cls(path, path)
        if isinstance(given, Image.Image):
            return cls(given)
        if isinstance(given, np.ndarray):
            return cls(_checked(given))
        content = given.read() if hasattr(given, "read") else given
        if not isinstance(content, bytes | bytearray | memoryview):
            raise UserError(
                f"Give a path, bytes, a file opened with 'rb', a PIL image or an array, not {type(given).__name__}."
            )
        return cls(bytes(content))

    @cached_property
    def file_size(self) -> tuple[int, int]:
        """The upright height and width in an image file's header; else zeros."""
        if isinstance(self.content, str | bytes):
            with suppress(UserError):  # reading it will say so
                width, height, _ = read_header(self.content)
                return height, width
        return 0, 0

    @property
    def area(self) -> int:
        """Its number of pixels, where that is known without decoding it; else 0."""
        content = self.content
        if isinstance(content, VideoFrame):
            return content.area
        if isinstance(content, np.ndarray):
            return content.shape[0] * content.shape[1]
        if isinstance(content, Image.Image):
            return content.width * content.height
        return math.prod(self.file_size)

    def reduction(self, info: ModelInfo) -> int:
        """How far a JPEG may be reduced as it is decoded, and leave the model's input the same within rounding."""
        height, width = self.file_size
        for factor in 8, 4, 2:
            is_enough = max(height, width) >= factor * LEAST_DECODED_SIDE
            is_exact = height % factor == width % factor == 0  # or the last pixels would reach past the border
            if is_enough and is_exact and height >= factor * OVERSAMPLING * info.input_size(height, width)[0]:
                return factor
        return 1

    @property
    def place(self) -> dict[str, Any]:
        """Those of ``file_name``, ``frame`` and ``time`` that it has."""
        seconds = None if self.time is None else round(self.time, 6)
        known = {"file_name": self.file_name, "frame": self.frame, "time": seconds}
        return {key: value for key, value in known.items() if value is not None}

    def rgb(self, pixel_rule: str, reduction: int = 1) -> np.ndarray:
        content = self.content
        if content is None:
            raise UserError("This result has not kept its picture. Draw it with result.draw(picture).")
        if isinstance(content, VideoFrame):
            return content.rgb()
        if isinstance(content, np.ndarray):
            return content[:, :, ::-1] if content.ndim == 3 else read_image(Image.fromarray(content), pixel_rule)
        return read_image(content, pixel_rule, reduction)

    def without_pixels(self) -> "Picture":
        return self if isinstance(self.content, str) else Picture(None, self.file_name, self.frame, self.time)


def is_video(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in VIDEO_SUFFIXES


def video_pictures(video: VideoReader) -> Iterator[Picture]:
    return (Picture(frame, str(video.path), frame.number, frame.time) for frame in video)


def camera_pictures(number: int) -> Iterator[Picture]:
    """Through OpenCV, which numbers the cameras in one way on every system."""
    camera = cv2.VideoCapture(number)
    try:
        start = None
        for frame in count():
            delivered, bgr = camera.read()
            if not delivered:
                raise UserError(f"Camera {number} gives no picture. Check that it is connected, and not in use.")
            now = time.monotonic()
            start = start or now
            yield Picture(bgr, None, frame, now - start)
    finally:
        camera.release()


def _checked(array: np.ndarray) -> np.ndarray:
    if array.shape[2:] == (1,):
        array = array[..., 0]
    is_colour = array.shape[2:] == (3,) and array.dtype == np.uint8
    is_gray = array.ndim == 2 and array.dtype in (np.uint8, np.uint16, np.int16, np.int32, np.float32, np.float64)
    if not (array.size and (is_colour or is_gray)):
        raise UserError(
            "Give a uint8 BGR array of shape (H, W, 3) or a gray one of shape (H, W), "
            f"not a {array.dtype} array of shape {array.shape}."
        )
    return array
