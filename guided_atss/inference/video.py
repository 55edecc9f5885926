"""Reading and writing videos, a frame at a time. Every frame is an RGB uint8 array."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from ..utils.errors import UserError

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
_COUNTED = {".avi", ".m4v", ".mov", ".mp4"}  # the others' lengths are estimates
_AHEAD = 16
_USUAL_RATE = 25.0


class VideoReader:
    """The upright frames of a file, decoded ahead of their use. One that stops early raises after its last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.capture = cv2.VideoCapture(_local(path), cv2.CAP_FFMPEG)
        self.rate = rate if (rate := self.capture.get(cv2.CAP_PROP_FPS)) > 0 else _USUAL_RATE
        self.length = max(1, int(self.capture.get(cv2.CAP_PROP_FRAME_COUNT)))

    def __iter__(self) -> Iterator[np.ndarray]:
        count = 0
        with ThreadPoolExecutor(1) as decoder:
            pending = deque(decoder.submit(self._read) for _ in range(_AHEAD))
            while (frame := pending.popleft().result()) is not None:
                pending.append(decoder.submit(self._read))
                count += 1
                yield frame
        self.capture.release()
        if not count:
            raise UserError(f"{self.path}: not a video that can be read. Save it as MP4.")
        if self.path.suffix.lower() in _COUNTED and count < 0.9 * self.length:  # editors may hide a few frames
            raise UserError(f"{self.path}: ends after {count} of {self.length} frames. Copy it again.")

    def _read(self) -> np.ndarray | None:
        more, frame = self.capture.read()
        return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB) if more else None


class VideoWriter:
    """An MP4 file of frames of one size."""

    def __init__(self, path: Path, rate: float, height: int, width: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # rather than write through a link
        self.writer = cv2.VideoWriter(
            _local(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), rate, (width, height)
        )
        if not self.writer.isOpened():
            raise UserError(f"{path}: cannot be written as a video. Choose another --output, or give --no-pictures.")

    def write(self, rgb: np.ndarray) -> None:
        self.writer.write(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self.writer.release()


def _local(path: Path) -> str:
    """Absolute, or FFmpeg would take "a:b.mp4" for an address. OpenCV crashes on a name that is not UTF-8."""
    try:
        return os.fsencode(path.absolute()).decode()
    except UnicodeDecodeError:
        raise UserError(f"{path}: a video's path must be UTF-8. Rename it.") from None
