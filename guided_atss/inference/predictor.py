"""Detection from a checkpoint alone."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from detectron2.structures import Instances

from ..checkpoint.conventions import overridden_for_inference
from ..checkpoint.file import Checkpoint
from ..config.allowlist import import_parts
from ..config.settings import FastPaths
from ..data.inputs import Input, to_device
from ..evaluation.objects import PROPOSAL_CLASS, as_detections, found_key
from ..utils.errors import UserError, did_you_mean
from .pictures import Picture, PictureLike, camera_pictures
from .result import Result
from .runner import InferenceRunner, load_runner
from .sources import Skipped, list_sources, open_source
from .streaming import budget, windows
from .tiles import check_tile, detect_in_tiles


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise UserError(f"The threshold is {threshold}. Give a score from 0 to 1.")


class Predictor:
    """``Predictor("run/model_best.pth")("photo.jpg")["instances"]``

    Args:
        threshold: drop detections or proposals that score less. By default all stay, as in scoring.
        classes: report only the classes of these names.
        size: the shorter side to resize to, in place of the one that the model was trained at.
        tile: also look at a large photo in overlapping tiles, whose shorter side has this many of its pixels.
        overrides: changes to the checkpoint's settings, as a dict or as ``key=value`` texts.
        precision: "auto", "bfloat16", "float16" or "float32".
        proposals_from: for Fast R-CNN, the checkpoint of the network that proposes its boxes.
        compile: spend minutes on the first pictures, to be faster on the rest.
        imports: modules or files that define your own parts of the model, as ``--import`` takes.
        fast_paths: on a GPU, "auto", "off", or a list of names, as ``train.fast_paths`` takes.

    Attributes:
        classes: the name of each value of ``pred_classes``.
        reported_classes: the names that a result can hold.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        *,
        device: str | torch.device = "auto",
        threshold: float = 0.0,
        classes: Iterable[str] | None = None,
        size: int | None = None,
        tile: int | None = None,
        overrides: Iterable[str] | Mapping[str, Any] = (),
        precision: str = "auto",
        proposals_from: str | Path | None = None,
        compile: bool = False,
        imports: Sequence[str | Path] = (),
        fast_paths: FastPaths = "auto",
    ) -> None:
        import_parts(imports)
        check_threshold(threshold)
        loaded = Checkpoint.load(checkpoint)
        if changes := _as_texts(overrides) + ([] if size is None else [f"data.size={size}"]):
            loaded.spec = overridden_for_inference(loaded.spec, changes)
        self.classes, self.threshold = loaded.spec.classes, threshold
        possible = [PROPOSAL_CLASS] if loaded.spec.only_proposes else self.classes
        self.reported_classes = possible if classes is None else _known_classes(classes, possible)
        self._is_reported = torch.tensor([name in self.reported_classes for name in possible])
        if loaded.spec.needs_proposals != (proposals_from is not None):
            raise UserError(f"{checkpoint}: give --proposals-from CHECKPOINT for Fast R-CNN, and for no other model.")
        if tile is not None:
            check_tile(tile, loaded.spec)
        self.tile = tile
        self.checkpoints = [path for path in (checkpoint, proposals_from) if path is not None]
        self.detector = load_runner(loaded, device, precision, compile, fast_paths)
        self.proposer = None
        if proposals_from is not None:
            self.proposer = load_runner(
                Checkpoint.load(proposals_from).first_stage(), device, precision, False, fast_paths
            )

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

    def prepare(self, picture: PictureLike | Picture) -> Input:
        """Decode and shrink one picture; safe on any thread."""
        picture, preprocessor = Picture.of(picture), self.detector.spec.preprocessor
        with budget.holding(picture.area):
            rgb = picture.rgb(preprocessor.pixel_rule)
            return ({"photo": rgb} if self.tile else preprocessor(rgb)) | {"picture": picture}

    def held_pixels(self, picture: Picture) -> int:
        """How many a prepared picture keeps in memory at full size."""
        return picture.area if self.tile or not isinstance(picture.content, str) else 0

    def run(self, inputs: Sequence[Input], guidance: bool = False) -> list[Result]:
        """The results for prepared pictures, in their order."""
        if self.tile:
            if guidance:
                raise UserError("Guided anchors are shown for a whole photo. Leave out --tile or --show-anchors.")
            return [self._tiled_result(item, self.tile) for item in inputs]
        outputs = self._detect(inputs, guidance)
        return [self._result(output, item["picture"]) for item, output in zip(inputs, outputs, strict=True)]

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

    def _detect(self, inputs: Sequence[Input], guidance: bool) -> list[dict[str, Any]]:
        outputs: dict[int, dict[str, Any]] = {}
        for batch in self.detector.batches([item["input_size"] for item in inputs]):
            placed = to_device([inputs[position] for position in batch], self.detector.runtime.device)
            if self.proposer is not None:
                self._add_proposals(placed, self.proposer)
            outputs.update(zip(batch, self.detector(placed, guidance), strict=True))
        return [outputs[position] for position in range(len(inputs))]

    def _result(self, output: dict[str, Any], picture: Picture) -> Result:
        found, key, spec = as_detections(output), found_key(output), self.detector.spec
        kept = (found.scores >= self.threshold) & self._is_reported.to(found.scores.device)[found.pred_classes]
        result = Result(output | {key: output[key][kept]}, picture, spec)
        result.at_limit = not spec.only_proposes and self._is_at_limit(found)
        return result

    def _tiled_result(self, item: Input, tile: int) -> Result:
        found, views = detect_in_tiles(self.detector, item["photo"], tile)
        result = self._result({"instances": found}, item["picture"])
        result.at_limit = any(self._is_at_limit(view.found) for view in views[1:] or views)
        return result

    def _is_at_limit(self, found: Instances) -> bool:
        return int((found.scores >= self.threshold).sum()) >= self.detector.spec.max_detections

    def _add_proposals(self, inputs: list[Input], proposer: InferenceRunner) -> None:
        """The proposer sees the same pixels, and with no original size given answers in their coordinates."""
        same_order = proposer.spec.preprocessor.input_format == self.detector.spec.preprocessor.input_format
        found = proposer([{"image": item["image"] if same_order else item["image"].flip(0)} for item in inputs])
        for item, output in zip(inputs, found, strict=True):
            item["proposals"] = output["proposals"][: self.detector.spec.test_proposals]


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
