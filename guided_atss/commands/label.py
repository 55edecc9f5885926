"""``guided-atss label``: a model's detections as a data set, to be corrected and trained on."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from ..data.dataset import load_dataset
from ..data.formats.writing import IMAGE_FOLDERS, Files, LabelledSet
from ..data.holdout import History
from ..data.images import read_header
from ..evaluation.detections import Detections
from ..inference.base import Input
from ..inference.pictures import Picture, is_video
from ..inference.predictor import Predictor
from ..inference.sources import Skipped, Source, distinct_names, list_sources, open_source
from ..inference.streaming import budget, windows
from ..utils.console import logger, progress_bar
from ..utils.errors import UserError
from ..utils.outputs import RECORD, OutputFolder
from ..utils.signals import stop_when_ready
from ..utils.text import printable

KEPT_FORMATS = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}
LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF", "WEBP")
THINNEST = 1.0  # pixels; labelling tools drop or refuse a thinner box


class _Photo(NamedTuple):
    file_name: str  # of its copy
    prepared: Input


def label(predictor: Predictor, paths: Sequence[Path], output: Path, kind: str) -> None:
    """Write the set in the format ``kind``. Files that cannot be read are named, and fail the command at its end."""
    if predictor.info.only_proposes:
        raise UserError("A proposal network names no classes. Label with a detector.")
    for name in predictor.info.classes if kind == "voc" else ():
        if ":" in name or name.startswith("#") or not name.isprintable():
            raise UserError(f"VOC's files cannot hold the class name {name!r}. Choose --format coco or yolo.")
    with OutputFolder(output) as folder:
        if any(path.name != RECORD for path in output.iterdir()):
            raise UserError(f"{output} is not empty, and may hold corrected labels. Choose a new --output.")
        _Labelling(predictor, folder, kind).run(paths)


class _Labelling:
    def __init__(self, predictor: Predictor, folder: OutputFolder, kind: str) -> None:
        self.predictor, self.folder, self.kind = predictor, folder, kind
        self.skipped, self.faults, self.at_limit = Skipped(), 0, 0
        description = f"Model-labelled by guided_atss, at a score threshold of {predictor.threshold:g}."
        self.labelled = LabelledSet([], predictor.info.classes, predictor.info.category_ids, description)

    def run(self, paths: Sequence[Path]) -> None:
        sources = self._sources(paths)
        try:
            self._detect(sources)
        finally:
            with stop_when_ready():  # the photos that are done stay a whole set
                self._save()
        if self.faults:
            others = "the others are labelled" if self.labelled.records else "nothing was written"
            raise UserError(f"{self.faults:,} of the inputs failed, and {others}.")

    def _sources(self, paths: Sequence[Path]) -> list[Source]:
        """Named for one flat folder, as labelling tools want it."""
        sources = list_sources(paths, self._report, self.skipped, self.folder.path)
        self.skipped.update((source.path, "videos are not labelled") for source in sources if is_video(source.path))
        sources = [source for source in sources if source.path not in self.skipped]
        if not sources:
            self.skipped.log()
            raise UserError("There is nothing to label. Give images or folders of them.")
        names = distinct_names(_plain_name(source.name) for source in sources)
        return [Source(source.path, name) for source, name in zip(sources, names, strict=True)]

    def _detect(self, sources: Sequence[Source]) -> None:
        def held_pixels(source: Source) -> int:
            return self.predictor.held_pixels(Picture(source.path)) if os.path.isfile(source.path) else 0

        with progress_bar() as bar, closing(windows(self._prepare, sources, held_pixels)) as prepared:
            task = bar.add_task("Labelling", total=len(sources))
            for window in prepared:
                photos = list(filter(None, window))
                predictions = self.predictor.predictions([photo.prepared for photo in photos])
                for photo, prediction in zip(photos, predictions, strict=True):
                    (height, width), annotations = prediction.found.image_size, list(_annotations(prediction.found))
                    record = dict(file_name=photo.file_name, height=height, width=width, annotations=annotations)
                    self.labelled.records.append(record)
                    self.at_limit += prediction.at_limit
                bar.advance(task, len(window))

    def _prepare(self, source: Source) -> _Photo | None:
        try:
            (picture,), _ = open_source(source.path, self.skipped)
            prepared = self.predictor.prepare(picture)
        except UserError as error:
            self._report(str(error))
            return None
        return _Photo(self._copy(picture, source), prepared)

    def _copy(self, picture: Picture, source: Source) -> str:
        """Byte for byte, if every tool shows the file as the model saw it. Else upright, in 8-bit RGB."""
        stored, is_plain = _storage(source.path)
        suffix = KEPT_FORMATS[stored] if is_plain else ".jpg" if stored in LOSSY_FORMATS else ".png"
        name = f"{IMAGE_FOLDERS[self.kind]}/{source.name}{suffix}"
        with self.folder.open(name) as file:
            if is_plain:
                file.write(Path(source.path).read_bytes())
            else:
                with budget.holding(picture.area):
                    upright = Image.fromarray(picture.rgb(self.predictor.info.pixel_rule))
                    upright.save(file, "JPEG" if suffix == ".jpg" else "PNG", quality=95, subsampling=0)
        return os.path.abspath(self.folder.path / name)

    def _save(self) -> None:
        self.skipped.log()
        folder, records = self.folder, self.labelled.records
        done = {record["file_name"] for record in records}
        folder.remove(name for name in folder.names() if os.path.abspath(folder.path / name) not in done)
        if not records:
            return
        self._write(getattr(self.labelled, self.kind)())
        if self.kind == "yolo":
            self._set_aside()
        if self.at_limit:
            logger.warning(f"{self.at_limit:,} images reach the model's limit on detections, and may lack labels.")
        boxes, blank = sum(len(r["annotations"]) for r in records), sum(not r["annotations"] for r in records)
        logger.info(f"{boxes:,} model-labelled boxes in {len(records):,} images, {blank:,} with none: {folder.path}")

    def _set_aside(self) -> None:
        """Ultralytics needs a validation split, so the list names the photos that ``train`` would set aside."""
        try:
            validation = load_dataset(self.folder.path).sides(None, None, History()).val
        except UserError:
            logger.warning("val.txt is empty, since there are too few different labelled photos to set any aside.")
        else:
            self._write(self.labelled.yolo_lists({record["file_name"] for record in validation}))

    def _write(self, files: Files) -> None:
        for name, text in files:
            with self.folder.stage(name, durable=False) as path:
                path.write_text(text, encoding="utf-8")

    def _report(self, fault: str) -> None:
        self.faults += 1
        logger.warning(printable(fault))


def _plain_name(name: str) -> str:
    """Of letters, their marks and digits. In a list of bare names, what follows a dot would pass for a suffix."""
    return "".join(c if c == "-" or unicodedata.category(c)[0] in "LMN" else "_" for c in name)


def _storage(path: str) -> tuple[str, bool]:
    """A readable file's format, and whether it is an upright, opaque JPEG or PNG of 8 bits."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        is_deep = ";16" in str(image.tile[0].args) if image.tile else False
        is_plain = image.mode in ("RGB", "L") and not (is_deep or image.has_transparency_data)
        return str(image.format), is_plain and image.format in KEPT_FORMATS and read_header(path)[2] == 1
    return "TIFF", False  # of a kind that Pillow does not read


def _annotations(found: Detections) -> Iterator[dict]:
    found = found[(found.boxes[:, 2:] - found.boxes[:, :2]).min(1) >= THINNEST]
    masks = found.masks
    for index, (box, category) in enumerate(zip(found.boxes.tolist(), found.classes.tolist(), strict=True)):
        annotation = dict(bbox=box, category_id=category)
        if masks is not None:
            x0, y0, x1, y1 = box
            annotation["segmentation"] = _outlines(masks[index]) or [[x0, y0, x1, y0, x1, y1, x0, y1]]
        yield annotation


def _outlines(mask: np.ndarray) -> list[list[float]]:
    """The outer edge of each part, within a pixel, with few enough corners to be edited."""
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    polygons = (cv2.approxPolyDP(contour, 0.75, closed=True) for contour in contours)
    return [(polygon.ravel() + 0.5).tolist() for polygon in polygons if len(polygon) >= 3]
