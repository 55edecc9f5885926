"""Detection from a checkpoint or an ONNX file alone."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ..config.settings import FastPaths
from ..evaluation.one_label import with_one_label
from ..utils.errors import UserError, did_you_mean
from .base import Input
from .loading import load_model, open_runner
from .onnx_file import OnnxFile
from .options import with_options
from .pictures import Picture, PictureLike, camera_pictures
from .result import Prediction, Result
from .sources import Skipped, list_sources, open_source
from .streaming import budget, windows

if TYPE_CHECKING:
    import torch


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise UserError(f"The threshold is {threshold}. Give a score from 0 to 1.")


class Predictor:
    """``Predictor("run/model_best.pth")("photo.jpg")["instances"]``

    Args:
        checkpoint: or an ONNX file that ``export`` wrote.
        threshold: drop detections or proposals that score less. By default all stay, as in scoring.
        classes: report only the classes of these names.
        size: the shorter side to resize to, in place of the one that the model was trained at.
        tile: also look at a large photo in overlapping tiles, whose shorter side has this many of its pixels.
            By default those that the model was trained on; 0 for none.
        augment: also look at the picture mirrored and at other sizes, and merge the boxes. Slower, and a little better.
        overrides: changes to the checkpoint's settings, as a dict or as ``key=value`` texts.
        precision: "auto", "bfloat16", "float16" or "float32".
        proposals_from: for Fast R-CNN, the checkpoint of the network that proposes its boxes.
        compile: spend minutes on the first pictures, to be faster on the rest.
        imports: modules or files that define your own parts of the model, as ``--import`` takes.
        fast_paths: on a GPU, "auto", "off", or a list of names, as ``train.fast_paths`` takes.
        runtime: for an ONNX file, "auto", "onnxruntime" or "openvino".

    Attributes:
        classes: the name of each value of ``pred_classes``.
        reported_classes: the names that a result can hold.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        *,
        device: "str | torch.device" = "auto",
        threshold: float = 0.0,
        classes: Iterable[str] | None = None,
        size: int | None = None,
        tile: int | None = None,
        augment: bool = False,
        overrides: Iterable[str] | Mapping[str, Any] = (),
        precision: str = "auto",
        proposals_from: str | Path | None = None,
        compile: bool = False,
        imports: Sequence[str | Path] = (),
        fast_paths: FastPaths = "auto",
        runtime: str = "auto",
    ) -> None:
        if imports:
            from ..config.allowlist import import_parts

            import_parts(imports)
        check_threshold(threshold)
        model = load_model(checkpoint, _as_texts(overrides) + ([] if size is None else [f"data.size={size}"]))
        if isinstance(model, OnnxFile) and threshold:
            model.warn_if_above(threshold)
        self.info = model.info
        self.classes, self.augment = self.info.classes, augment
        self.tile = self.info.tile if tile is None else tile
        possible = self.info.output_classes
        self.reported_classes = possible if classes is None else _known_classes(classes, possible)
        self._is_reported = np.array([name in self.reported_classes for name in possible])
        if self.info.needs_proposals != (proposals_from is not None):
            raise UserError(f"{checkpoint}: give --proposals-from CHECKPOINT for Fast R-CNN, and for no other model.")
        self.checkpoints = [path for path in (checkpoint, proposals_from) if path is not None]
        self.detector = open_runner(model, device, precision, fast_paths, runtime, compile, proposals_from)
        self.runner = with_options(self.detector, tile=tile, augment=augment)
        self.threshold = threshold

    def __call__(self, picture: PictureLike, guidance: bool = False) -> Result:
        """Detect in a file, its bytes, a PIL image, or an array: uint8 BGR as ``DefaultPredictor`` takes, or gray."""
        return self.run([self.prepare(picture)], guidance)[0]

    def batch(self, pictures: Iterable[PictureLike], guidance: bool = False) -> list[Result]:
        """The same results as calling on each picture, faster."""
        if isinstance(pictures, str | os.PathLike):
            raise UserError(f"batch() takes a list of pictures, and got the one path {pictures}. Try stream().")
        results = []
        for result in self._results(map(Picture.of, pictures), guidance):
            if not isinstance(pictures, Sequence | np.ndarray):  # a generator's pictures might not all fit in memory
                result.picture = result.picture.without_pixels()
            results.append(result)
        return results

    def stream(self, source: str | Path | int | Iterable[PictureLike], guidance: bool = False) -> Iterator[Result]:
        """A result for each image and frame in a folder, a video, a camera of this number, or a list of these files."""
        if isinstance(source, int):  # one at a time, since a window would lag behind the camera
            return (self.run([self.prepare(picture)], guidance)[0] for picture in camera_pictures(source))
        return self._results(_pictures_in([source] if isinstance(source, str | os.PathLike) else source), guidance)

    @property
    def threshold(self) -> float:
        return self._threshold

    @threshold.setter
    def threshold(self, threshold: float) -> None:
        self._threshold = threshold
        self.runner.may_drop_below(threshold)

    def prepare(self, picture: PictureLike | Picture, keep_up_to: int = 0) -> Input:
        """Decode and shrink one picture; safe on any thread. The "decoded" pixels stay, if they are so few."""
        picture = Picture.of(picture)
        with budget.holding(picture.area):
            rgb = picture.rgb(self.info.pixel_rule, reduction := self.reduction(picture))
            size = self.info.input_size(*picture.file_size) if reduction > 1 else None
            item = self.runner.prepare(rgb, size) | {"picture": picture}
        if reduction > 1:
            item["height"], item["width"] = picture.file_size
        return item | ({"decoded": rgb} if rgb.shape[0] * rgb.shape[1] <= keep_up_to else {})

    def reduction(self, picture: Picture) -> int:
        """By how much its sides are divided as it is decoded, if it is a JPEG file."""
        return 1 if self.runner.keeps_photos else picture.reduction(self.info)

    def held_pixels(self, picture: Picture) -> int:
        """How many a prepared picture keeps in memory at full size."""
        return picture.area if self.runner.keeps_photos or not isinstance(picture.content, str) else 0

    def run(self, inputs: Sequence[Input], guidance: bool = False) -> list[Result]:
        """The results for prepared pictures, in their order."""
        return list(map(Result, self.predictions(inputs, guidance)))

    def predictions(self, inputs: Sequence[Input], guidance: bool = False) -> list[Prediction]:
        """``run``, in NumPy."""
        predictions = []
        for item, found in zip(inputs, self.runner.detect(inputs, guidance), strict=True):
            kept = found[found.scores >= self.threshold]
            if self.info.one_label:
                kept = with_one_label(kept, self.info.shared_classes)
            kept = kept[self._is_reported[kept.classes]]
            predictions.append(Prediction(kept, item["picture"], self.info, found.cutoff >= self.threshold))
        return predictions

    def _results(self, pictures: Iterable[Picture], guidance: bool) -> Iterator[Result]:
        """A picture that fails raises in its turn, after the results of those before it."""
        faults: list[UserError] = []

        def until_fault() -> Iterator[Picture]:
            try:
                yield from pictures
            except UserError as error:
                faults.append(error)

        def prepare(picture: Picture) -> Input | UserError:
            try:
                return self.prepare(picture)
            except UserError as error:
                return error

        for window in windows(prepare, until_fault(), self.held_pixels):
            ready: list[Input] = []
            for item in window:
                if isinstance(item, UserError):
                    yield from self.run(ready, guidance)
                    raise item
                ready.append(item)
            yield from self.run(ready, guidance)
        if faults:
            raise faults[0]


def _as_texts(overrides: Iterable[str] | Mapping[str, Any]) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in overrides.items()]
    return [overrides] if isinstance(overrides, str) else list(overrides)


def _known_classes(wanted: Iterable[str], classes: list[str]) -> list[str]:
    """In the model's order."""
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    for name in wanted:
        if name not in classes:
            listed = f" It has {', '.join(map(repr, classes[:20]))}{', ...' if len(classes) > 20 else '.'}"
            raise UserError(f"The model has no class {name!r}.{did_you_mean(str(name), classes) or listed}")
    return [name for name in classes if name in wanted]


def _pictures_in(sources: Iterable[PictureLike]) -> Iterator[Picture]:
    def refuse(fault: str) -> NoReturn:
        raise UserError(fault)

    skipped = Skipped()
    try:
        for given in sources:
            if isinstance(given, str | os.PathLike):
                for source in list_sources([Path(given)], refuse, skipped):
                    yield from open_source(source.path, skipped)[0]
            else:
                yield Picture.of(given)
    finally:
        skipped.log()
