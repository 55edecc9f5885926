"""``guided-atss predict``: decoding, detecting and drawing as one stream."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances
from PIL import Image

from ..data.images import read_image
from ..data.inputs import Input
from ..data.loader import prefetch
from ..evaluation.coco import result_rows
from ..evaluation.drawing import draw_detections, draw_guidance
from ..inference.predictor import Predictor, windows
from ..inference.sources import Source, list_sources
from ..inference.video import VideoReader, VideoWriter
from ..modeling import GuidedAnchoring
from ..utils.console import logger, progress_bar
from ..utils.errors import UserError
from ..utils.files import replacing
from ..utils.text import printable

RESULTS = "predictions.json"
DRAWN_AHEAD = 16


@dataclass
class Frame:
    """An image, or one frame of a video, on its way through the stream."""

    source: Source
    video: VideoReader | None = None
    number: int = 0
    pixels: np.ndarray | None = None  # only a video's: an image is read again to be drawn, which spares memory
    output: dict[str, Any] = field(default_factory=dict)

    def read(self) -> np.ndarray:
        return read_image(self.source.path) if self.pixels is None else self.pixels


def predict(
    predictor: Predictor, paths: Sequence[Path], folder: Path, *, pictures: bool = True, show_anchors: bool = False
) -> None:
    """Write ``predictions.json`` and pictures. Files that cannot be read are named, and fail the command at its end."""
    if show_anchors and not pictures:
        raise UserError("Give either --show-anchors or --no-pictures, not both.")
    if show_anchors and not any(isinstance(part, GuidedAnchoring) for part in predictor.detector.model.modules()):
        raise UserError("This model has no guided anchors to show. Leave out --show-anchors.")
    _Run(predictor, folder, pictures, show_anchors).run(paths)


class _Run:
    def __init__(self, predictor: Predictor, folder: Path, pictures: bool, show_anchors: bool) -> None:
        self.predictor, self.folder, self.pictures, self.show_anchors = predictor, folder, pictures, show_anchors
        self.faults: list[str] = []
        self.images = self.detections = 0
        self.bar = progress_bar()
        self.task = self.bar.add_task("Detecting")

    def run(self, paths: Sequence[Path]) -> None:
        sources = list_sources(paths, self.folder, self._report)
        if not sources:
            raise UserError("There is nothing to predict on. Give images, videos or folders of them.")
        if self.pictures:
            self._refuse_to_overwrite(sources)
        interrupted = True
        with self.bar, _json_list(self.folder / RESULTS) as write, suppress(KeyboardInterrupt):
            detected = self._detect(self._frames(sources), write)
            if self.pictures:
                self._film(prefetch(self._draw, detected, DRAWN_AHEAD))
            else:
                for _ in detected:
                    pass
            interrupted = False
        logger.info(
            f"{self.detections:,} detections scoring {self.predictor.threshold:g} or more in {self.images:,} images"
            f"{' and frames' * any(source.is_video for source in sources)}: {self.folder / RESULTS}"
        )
        if interrupted:
            raise KeyboardInterrupt
        if self.faults:
            raise UserError(f"{len(self.faults):,} of the inputs failed, and the others' results are saved.")

    def _report(self, fault: object) -> None:
        self.faults.append(printable(str(fault)))
        logger.warning(printable(str(fault)))

    def _refuse_to_overwrite(self, sources: Sequence[Source]) -> None:
        """Pictures never go beside an input, and replace files only where an earlier run left its results."""
        folders = {os.path.dirname(source.path) for source in sources}
        folders |= {os.path.dirname(os.path.realpath(path)) for path, _ in sources if os.path.islink(path)}
        inputs = {Path(folder).resolve() for folder in folders}
        for name in {os.path.dirname(source.name) for source in sources}:
            if (self.folder / name).resolve() in inputs:
                raise UserError(
                    f"{self.folder / name} holds inputs, which pictures would replace. Choose another --output."
                )
        if self.folder.exists() and not (self.folder / RESULTS).exists():
            for source in sources:
                for anchors in {False, self.show_anchors}:
                    if (path := source.picture(self.folder, anchors)).exists():
                        raise UserError(f"{path} exists, and is not from an earlier run. Choose another --output.")

    def _frames(self, sources: Sequence[Source]) -> Iterator[Frame]:
        total = len(sources)
        self.bar.update(self.task, total=total)
        for source in sources:
            try:
                if not os.path.isfile(source.path):  # a pipe would block for ever
                    raise UserError(f"{source.path}: not a file, or a broken link. Replace or remove it.")
                if source.is_video:
                    video = VideoReader(Path(source.path))
                    self.bar.update(self.task, total=(total := total + video.length - 1))
                    yield from (Frame(source, video, number, pixels) for number, pixels in enumerate(video))
                else:
                    yield Frame(source)
            except UserError as error:
                self._report(error)

    def _prepare(self, frame: Frame) -> tuple[Frame, Input] | None:
        try:
            item = self.predictor.detector.spec.preprocessor(frame.read())
        except UserError as error:
            self._report(error)
            return None
        if not self.pictures:
            frame.pixels = None
        return frame, item

    def _detect(self, frames: Iterable[Frame], write: Callable[[list[dict]], None]) -> Iterator[Frame]:
        for window in windows(self._prepare, frames):
            ready = [pair for pair in window if pair is not None]
            outputs = self.predictor.run([item for _, item in ready], self.show_anchors)
            for (frame, _), output in zip(ready, outputs, strict=True):
                frame.output = output
                self.images += 1
                rows = self._rows(frame, self.images)
                self.detections += len(rows)
                write(rows)
                yield frame
                self.bar.advance(self.task)

    def _rows(self, frame: Frame, image_id: int) -> list[dict]:
        if "instances" in frame.output:
            described = self.predictor.detector.spec
            rows = result_rows(frame.output["instances"], image_id, described.classes, described.category_ids)
        else:
            rows = result_rows(_as_detections(frame.output["proposals"]), image_id, ["object"], [1])
        place = {"file_name": frame.source.path} | ({"frame": frame.number} if frame.video else {})
        return [row | place for row in rows]

    def _draw(self, frame: Frame) -> tuple[Frame, list[np.ndarray]]:
        """Saves an image's pictures. A video's are handed on, since they must be written in order."""
        try:
            photo, found = frame.read(), frame.output["instances" if "instances" in frame.output else "proposals"]
            drawn = [draw_detections(photo, found, self.predictor.classes)]
            if self.show_anchors:
                drawn.append(draw_guidance(photo, frame.output["guidance"]))
            if frame.video:
                return frame, drawn
            for anchors, picture in zip((False, True), drawn, strict=False):
                with replacing(frame.source.picture(self.folder, anchors)) as file:
                    Image.fromarray(picture).save(file, "JPEG", quality=92)
        except (OSError, UserError, ValueError) as error:  # such as a side longer than JPEG allows
            self._report(f"{frame.source.path}: its picture cannot be made ({error}).")
        return frame, []

    def _film(self, stream: Iterable[tuple[Frame, list[np.ndarray]]]) -> None:
        """Draw the stream to its end, and write the frames of its videos."""
        video = None
        writers: list[VideoWriter] = []
        with ExitStack() as opened:
            for frame, drawn in stream:
                if drawn and frame.video and frame.video is not video:
                    opened.close()
                    video, writers = frame.video, []
                    try:
                        for anchors, picture in zip((False, True), drawn, strict=False):
                            path = frame.source.picture(self.folder, anchors)
                            writers.append(VideoWriter(path, video.rate, *picture.shape[:2]))
                            opened.callback(writers[-1].close)
                    except (OSError, UserError) as error:
                        self._report(error)
                for writer, picture in zip(writers, drawn, strict=False):
                    writer.write(picture)


def _as_detections(proposals: Instances) -> Instances:
    scores = proposals.objectness_logits.sigmoid()
    classes = torch.zeros_like(scores, dtype=torch.int64)
    return Instances(proposals.image_size, pred_boxes=proposals.proposal_boxes, scores=scores, pred_classes=classes)


@contextmanager
def _json_list(path: Path) -> Iterator[Callable[[list[dict]], None]]:
    """A function that appends to a JSON list on disk."""
    separator = ""

    def write(rows: list[dict]) -> None:
        nonlocal separator
        if rows:
            text, separator = f"{separator}\n{json.dumps(rows)[1:-1]}", ","
            file.write(text.encode())

    with replacing(path) as file:
        file.write(b"[")
        yield write
        file.write(b"\n]\n")
