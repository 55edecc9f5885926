"""Reading and writing videos with PyAV, a frame at a time."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np

from ..data.images import MAX_PIXELS
from ..utils.errors import UserError

VIDEO_SUFFIXES = {
    *(".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mod", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"),
    *(".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"),
}
# FFmpeg goes by content, and some of its other formats are playlists, which open further files and addresses.
_OPEN_OPTIONS = {"format_whitelist": "asf,avi,flv,h264,hevc,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,ogg"}
_USUAL_FRAME_RATE = Fraction(25)
_TICK = Fraction(1, 90_000)  # of the videos that are written, in seconds
_BT601 = 6  # FFmpeg's number for the matrix with which OpenCV converts from RGB


class Turn(NamedTuple):
    """From a stored frame to the upright one, in this order."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Turn":
        matrix: Any = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # shown x = a x + c y, and shown y = b x + d y
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        if self.transpose:
            pixels = cv2.transpose(pixels)
        if self.flip_x:
            pixels = cv2.flip(pixels, 1)
        return cv2.flip(pixels, 0) if self.flip_y else pixels


@dataclass(frozen=True)
class VideoFrame:
    """A decoded frame. It is converted only when asked, which any thread may do."""

    decoded: av.VideoFrame
    number: int
    time: float  # in seconds from the first frame
    duration: float
    pixel_aspect: Fraction
    turn: Turn

    @property
    def area(self) -> int:
        return self.decoded.width * self.decoded.height

    def rgb(self) -> np.ndarray:
        """As a player shows it: upright, and with square pixels."""
        pixels = self.decoded.to_ndarray(format="rgb24", width=round(self.decoded.width * self.pixel_aspect))
        return self.turn.apply(pixels)


class VideoReader:
    """The frames that a player shows, with their times. A damaged file raises after the last that it can give.

    Attributes:
        length: an estimate of the number of frames.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = path
        av.logging.set_level(None)  # PyAV's default. torchvision has FFmpeg's threads log into Python, which can hang.
        unreadable = UserError(f"{path}: not a video that can be read. Copy it again, or save it as MP4.")
        try:
            self._container = av.open(f"file:{path}", container_options=_OPEN_OPTIONS)
        except av.FFmpegError:
            raise unreadable from None
        stream: Any = self._container.streams.best("video")
        if stream is None or stream.cctx is None or stream.cctx.width * stream.cctx.height > MAX_PIXELS:
            self._container.close()
            raise unreadable
        stream.cctx.thread_type = "AUTO"
        self._stream, self._damaged = stream, 0
        self.frame_rate = stream.guessed_rate or stream.average_rate or _USUAL_FRAME_RATE
        self.length = max(1, round((self._container.duration or 0) / av.time_base * self.frame_rate))

    def __iter__(self) -> Iterator[VideoFrame]:
        with self._container:
            stated, aspect = self._stated_duration(), self._stream.sample_aspect_ratio or Fraction(1)
            aspect = aspect if 1 / 4 <= aspect <= 4 else Fraction(1)
            frame, origin = None, 0.0
            for number, decoded in enumerate(self._decode()):
                stamp, expected = self._stamp(decoded), frame.time + frame.duration if frame else 0.0
                if stamp is not None and (frame is None or stamp - origin <= frame.time):
                    origin = stamp - expected  # the first frame, or a clock that starts again in joined clips
                time = expected if stamp is None else stamp - origin
                turn = frame.turn if frame else Turn.of(decoded)
                frame = VideoFrame(decoded, number, time, self._duration(decoded), aspect, turn)
                yield frame
        if frame is None:
            raise UserError(f"{self.path}: holds no frame that can be read. Copy it again.")
        end = frame.time + frame.duration
        if stated - (max(origin, 0) + end) > frame.duration + min(0.5, stated / 10):
            raise UserError(f"{self.path}: ends after {end:.1f} of {stated:.1f} seconds. Copy it again.")
        if self._damaged:
            raise UserError(f"{self.path}: damaged or cut short; {frame.number + 1} frames were read. Copy it again.")

    def _decode(self) -> Iterator[av.VideoFrame]:
        """Goes on past damage. Before the first frame there is none: a recording may start between two key frames."""
        started = False
        may_be_joined = self._container.format.name == "mpegts"  # where a seam counts as a corrupt packet
        try:
            for packet in self._container.demux(self._stream):
                try:
                    frames = packet.decode()
                    self._damaged += started and packet.is_corrupt and not may_be_joined
                except av.FFmpegError:
                    frames = []
                    self._damaged += started
                started = started or bool(frames)
                yield from frames
        except av.FFmpegError:
            self._damaged += 1
            with suppress(av.FFmpegError):
                yield from self._stream.decode(None)

    def _stamp(self, frame: av.VideoFrame) -> float | None:
        ticks = frame.dts if self._container.format.name == "avi" else frame.pts  # AVI stores no times of showing
        return None if ticks is None else float(ticks * self._stream.time_base)

    def _duration(self, frame: av.VideoFrame) -> float:
        known = frame.duration and frame.duration > 0 and self._container.format.name != "avi"
        return float(frame.duration * self._stream.time_base if known else 1 / self.frame_rate)

    def _stated_duration(self) -> float:
        """Of the pictures alone, in seconds; 0 where the format only lets it be estimated."""
        stream, name = self._stream, self._container.format.name
        if name.startswith("mov"):
            return float((stream.duration or 0) * stream.time_base)
        if name == "avi":
            return float(stream.frames * stream.time_base)
        if name.startswith("matroska") and len(self._container.streams) == 1:
            return (self._container.duration or 0) / av.time_base
        with suppress(KeyError, ValueError):
            hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
            return 3600 * hours + 60 * minutes + seconds
        return 0.0


class VideoWriter:
    """A silent H.264 video in an MP4 file, as browsers play it."""

    def __init__(self, path: str | Path, frame_rate: Fraction | int) -> None:
        self._container = av.open(f"file:{path}", "w", "mp4", container_options={"movflags": "faststart"})
        # Without B-frames, packets come in the order of their frames, and uneven times give the right length.
        # A fixed quantiser takes half the time of a rate factor.
        options = {"preset": "ultrafast", "qp": "24", "bf": "0"}
        self._stream: Any = self._container.add_stream("h264", frame_rate, options)
        self._stream.cctx.pix_fmt = "yuv420p"
        self._stream.cctx.time_base = self._stream.time_base = _TICK
        self._stream.cctx.colorspace = _BT601
        self._durations: dict[int, int] = {}  # by time, of the frames that are in the encoder
        self._last = -1

    def write(self, rgb: np.ndarray, time: float, duration: float) -> None:
        """Frames take the size of the first. An odd side gains a pixel, which H.264 needs."""
        height, width = rgb.shape[:2]
        if height % 2 or width % 2:
            rgb = np.pad(rgb, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        if self._last < 0:
            self._stream.cctx.height, self._stream.cctx.width = rgb.shape[:2]
        planes: Any = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)  # faster than FFmpeg
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        self._last = max(self._last + 1, round(time / _TICK))
        frame.pts, frame.time_base = self._last, _TICK
        self._durations[self._last] = round(duration / _TICK)
        self._encode(frame)

    def close(self) -> None:
        with self._container:
            if self._last >= 0:
                self._encode(None)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)
