"""``guided-atss predict``: decoding, detecting and drawing as one stream."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..evaluation.tables import write_csv
from ..inference.base import Input
from ..inference.journal import FILES, RESULTS, Journal, file_stamp, is_results_file, stamp
from ..inference.pictures import Picture
from ..inference.predictor import Predictor
from ..inference.result import Prediction
from ..inference.saving import CROPS, PictureSaver
from ..inference.sources import Skipped, Source, list_sources, open_source
from ..inference.streaming import windows
from ..inference.video import VideoFrame, VideoReader
from ..utils.console import logger, progress_bar
from ..utils.errors import UserError
from ..utils.outputs import OutputFolder
from ..utils.signals import stop_when_ready
from ..utils.text import printable

SKIPPED = "skipped.csv"
MUCH_SHRUNK = 4  # times, along a side
KEPT_PIXELS = 4_000_000  # a picture of up to so many is decoded once, and waits in memory to be drawn on


def predict(
    predictor: Predictor,
    paths: Sequence[Path],
    output: Path,
    *,
    pictures: bool = True,
    show_anchors: bool = False,
    full_pictures: bool = False,
    crops: bool = False,
    resume: bool = False,
) -> None:
    """Write results and pictures. Files that cannot be read are named, and fail the command at its end."""
    if show_anchors and not pictures:
        raise UserError("Give either --show-anchors or --no-pictures, not both.")
    if show_anchors and not predictor.detector.has_guidance:
        raise UserError("There are no guided anchors to show. Give a guided model's checkpoint, or no --show-anchors.")
    with OutputFolder(output, recognise=is_results_file) as folder:
        _Run(predictor, folder, pictures, show_anchors, full_pictures, crops).run(paths, resume)


@dataclass
class _File:
    """An input, and how it has fared."""

    source: Source
    stamp: list
    video: VideoReader | None = None
    unread: bool = False  # in whole or in part
    undrawn: bool = False


@dataclass
class _Step:
    """A picture on its way through the stream. One with no picture follows a file's last."""

    file: _File
    picture: Picture | None = None
    prepared: Input | None = None
    decoded: np.ndarray | None = None
    result: Prediction | None = None
    rows: list[dict] = field(default_factory=list)
    drawn: list[np.ndarray] = field(default_factory=list)


class _Run:
    def __init__(
        self,
        predictor: Predictor,
        folder: OutputFolder,
        pictures: bool,
        show_anchors: bool,
        full_pictures: bool,
        crops: bool,
    ) -> None:
        self.predictor, self.folder, self.crops = predictor, folder, crops
        self.classes = predictor.reported_classes
        self.saver = PictureSaver(folder, pictures, show_anchors, full_pictures, self.classes)
        settings = {
            "checkpoint": [file_stamp(path) for path in predictor.checkpoints],
            "size or overrides": predictor.detector.settings,
            "tile": predictor.tile,
            "data.one_label": predictor.info.one_label,
            "augment": predictor.info.test_passes if predictor.augment else None,
            "threshold": predictor.threshold,
            "classes": self.classes,
            "pictures": [pictures, show_anchors],
            "full pictures": full_pictures or None,
            "crops": crops,
        }
        self.journal = Journal(folder, settings)
        self.faults: list[tuple[str, str]] = []  # the file, where it is known, and the message
        self.skipped = Skipped()
        self.filming: _File | None = None
        self.at_limit = 0  # pictures in which the model reported all that it may
        self.empty_and_shrunk = 0  # pictures with no detection, whose small objects the model could not have seen
        self.bar = progress_bar()
        self.task = self.bar.add_task("Detecting")

    def run(self, paths: Sequence[Path], resume: bool) -> None:
        sources = list_sources(paths, self._report, self.skipped, self.folder.path)
        if not sources:
            self.skipped.log()
            raise UserError("There is nothing to predict on. Give images, videos or folders of them.")
        self._refuse_to_overwrite(sources)
        remaining, ended = sources, False
        try:
            if resume:
                remaining = self.journal.resume(sources)
                logger.info(f"{len(sources) - len(remaining):,} of {len(sources):,} files are finished already.")
            with self.bar:
                self._stream(remaining)
            ended = True
        finally:
            with stop_when_ready():
                saved = self._save(sources, ended)
        if self.faults:
            others = "the others' results are saved" if saved else "nothing was written"
            raise UserError(f"{len(self.faults):,} of the inputs failed, and {others}.")

    def _refuse_to_overwrite(self, sources: Sequence[Source]) -> None:
        """Pictures never go beside an input, where a later run would take them for inputs."""
        names = [name for source in sources for name in self.saver.picture_names(source)]
        folders = {os.path.dirname(source.path) for source in sources}
        folders |= {os.path.dirname(os.path.realpath(path)) for path, _ in sources if os.path.islink(path)}
        inputs = {Path(folder).resolve() for folder in folders}
        for name in {os.path.dirname(name) for name in names}:
            if (self.folder.path / name).resolve() in inputs:
                raise UserError(f"{self.folder.path / name} holds inputs. Choose another --output for the pictures.")
        crops = (self.folder.path / CROPS).resolve()
        if self.crops and any(folder.is_relative_to(crops) for folder in inputs):
            raise UserError(f"{self.folder.path / CROPS} holds inputs. Choose another --output for the crops.")
        self.folder.check([*FILES, SKIPPED, *names])

    def _stream(self, sources: Sequence[Source]) -> None:
        with closing(windows(self._prepare, self._steps(sources), self._held_pixels)) as prepared:
            detected = (step for window in prepared for step in self._detect(window))
            with closing(windows(self._draw, detected, self._held_pixels)) as drawn:
                for window in drawn:
                    for step in window:
                        self._finish(step)

    def _steps(self, sources: Sequence[Source]) -> Iterator[_Step]:
        total = len(sources)
        self.bar.update(self.task, total=total)
        for source in sources:
            file = _File(source, stamp(source))
            try:
                pictures, file.video = open_source(source.path, self.skipped)
                if file.video is not None:
                    total += file.video.length - 1
                    self.bar.update(self.task, total=total)
                yield from (_Step(file, picture) for picture in pictures)
            except UserError as error:
                file.unread = True
                self._report(str(error), source.path)
            if file.video is not None:
                yield _Step(file)

    def _held_pixels(self, step: _Step) -> int:
        if step.picture is None:
            return 0
        return max(
            self.predictor.held_pixels(step.picture), self._kept_pixels and min(self._kept_pixels, step.picture.area)
        )

    @property
    def _kept_pixels(self) -> int:
        return KEPT_PIXELS if self.saver.pictures or self.crops else 0

    def _prepare(self, step: _Step) -> _Step:
        if step.picture is not None:
            try:
                step.prepared = self.predictor.prepare(step.picture, self._kept_pixels)
                step.decoded = step.prepared.pop("decoded", None)
            except UserError as error:
                step.file.unread = True
                self._report(str(error), step.file.source.path)
        return step

    def _detect(self, steps: list[_Step]) -> Iterable[_Step]:
        ready = [step for step in steps if step.prepared is not None]
        inputs = [step.prepared for step in ready if step.prepared]
        results = self.predictor.predictions(inputs, self.saver.show_anchors)
        for step, result in zip(ready, results, strict=True):
            step.prepared, step.result, step.rows = None, result, result.rows()
            if self.crops:
                self.saver.name_crops(step.file.source, step.rows)
            self.journal.add_rows(result.picture.place, step.rows)
            self.at_limit += result.at_limit
            self.empty_and_shrunk += not step.rows and self._is_much_shrunk(result)
            self.bar.advance(self.task)
        return steps

    def _is_much_shrunk(self, result: Prediction) -> bool:
        height, width = result.found.image_size
        input_height, _ = result.info.input_size(height, width)
        return not self.predictor.tile and height >= MUCH_SHRUNK * input_height

    def _draw(self, step: _Step) -> _Step:
        if step.result is not None and not step.file.undrawn:
            try:
                reduction = self.predictor.reduction(step.result.picture)
                step.drawn = self.saver.draw(step.file.source, step.result, step.rows, step.decoded, reduction)
            except Exception as error:  # whatever it is, the detections are worth more than their picture
                self._report_undrawn(step.file, error)
        step.decoded = None
        return step

    def _finish(self, step: _Step) -> None:
        """Add a frame to its video, and after a file's last picture note that it is finished."""
        file, frame = step.file, step.picture and step.picture.content
        try:
            if file.video is not None and isinstance(frame, VideoFrame):
                if step.drawn and not file.undrawn:
                    self.filming = file
                    self.saver.film(file.source, frame, file.video.frame_rate, step.drawn)
                return
            self._close_video(whole=not file.unread)
        except Exception as error:
            self.saver.discard_video()
            self._report_undrawn(file, error)
        if not (file.unread or file.undrawn):
            self.journal.finish(file.source, file.stamp)

    def _close_video(self, whole: bool) -> None:
        """A part of a video is kept, but never in place of an earlier one."""
        file, self.filming = self.filming, None
        if file is not None:
            has_earlier = (self.folder.path / file.source.picture_name()).exists()
            if file.undrawn or (has_earlier and not whole):
                self.saver.discard_video()
            else:
                self.saver.finish_video()

    def _save(self, sources: Sequence[Source], ended: bool) -> bool:
        """After the last input, or after any stop. Returns whether there were results."""
        try:
            self._close_video(whole=False)
        except Exception as error:
            self._report(f"The unfinished video cannot be saved ({error}).")
        whole = ended and not self.faults
        pictures, detections = self.journal.close(self.classes, ended, whole)
        self.skipped.log()
        if not pictures:
            return False
        if self.skipped or self.faults:
            with self.folder.open(SKIPPED) as file:
                write_csv(file, ["file_name", "reason"], [*self.faults, *self.skipped.items()])
        else:
            self.folder.remove([SKIPPED])
        if whole and self.crops:
            self._remove_earlier_crops(sources)
        self._warn_of_missed_objects()
        logger.info(
            f"{detections:,} detections scoring {self.predictor.threshold:g} or more in {pictures:,} images or frames: "
            f"{self.folder.path / RESULTS}" + ("" if ended else ". Stopped early: add --resume to go on.")
        )
        return True

    def _warn_of_missed_objects(self) -> None:
        info = self.predictor.info
        if self.at_limit:
            logger.warning(
                f"{self.at_limit:,} images reach the model's limit of {info.max_detections} detections, so their "
                "counts may be too low. Raise it with an override (see docs/deployment.md)."
            )
        if self.empty_and_shrunk:
            logger.warning(
                f"{self.empty_and_shrunk:,} images with no detection were shrunk {MUCH_SHRUNK} times or more. "
                f"If the objects in them are small, try --tile {2 * info.size}."
            )

    def _remove_earlier_crops(self, sources: Sequence[Source]) -> None:
        """Left among the new ones, they would pass for detections."""
        current = {row["crop"] for row in self.journal.rows()}
        current.update(name for source in sources for name in self.saver.picture_names(source))
        self.folder.remove(name for name in self.folder.names() if Path(name).parts[0] == CROPS and name not in current)

    def _report(self, fault: str, path: str = "") -> None:
        self.faults.append((path, fault))
        logger.warning(printable(fault))

    def _report_undrawn(self, file: _File, error: Exception) -> None:
        if not file.undrawn:
            file.undrawn = True
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            self._report(f"{file.source.path}: its picture cannot be made ({reason}).", file.source.path)
