"""Detection from a checkpoint alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image

from ..checkpoint.file import Checkpoint
from ..data.inputs import Input, to_device
from ..data.loader import prefetch
from ..evaluation.objects import as_detections, found_key
from ..runtime.acceleration import accelerate, fuse_for_inference
from ..runtime.device import Runtime
from ..utils.errors import UserError
from .runner import MAX_BATCH, InferenceRunner

Item = TypeVar("Item")
Result = TypeVar("Result")
Picture = str | Path | Image.Image | np.ndarray
WINDOW = 2 * MAX_BATCH  # pictures that are sorted into batches together


def load_runner(
    checkpoint: Checkpoint, device: str | torch.device = "auto", precision: str = "auto", compiled: bool = False
) -> InferenceRunner:
    """For inference only; ``Checkpoint.build`` gives a model that can still train."""
    model = checkpoint.build()
    detector = InferenceRunner(model, checkpoint.spec, Runtime.place(model, device, precision))
    fuse_for_inference(model, detector.runtime.dtype)
    accelerate(detector, compiled)
    return detector


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise UserError(f"The threshold is {threshold}. Give a score from 0 to 1.")


def windows(prepare: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[list[Result]]:
    """Prepared items in their order, a list at a time. Threads prepare the next list while one is used."""
    prepared = prefetch(prepare, items, ahead=WINDOW)
    while window := list(islice(prepared, WINDOW)):
        yield window


class Predictor:
    """``Predictor("run/model_best.pth")("photo.jpg")["instances"]``

    Args:
        threshold: drop detections or proposals that score less. By default all stay, as in scoring.
        precision: "auto", "bfloat16", "float16" or "float32".
        proposals_from: for Fast R-CNN, the checkpoint of the network that proposes its boxes.
        compile: spend minutes on the first pictures, to be faster on the rest.

    Attributes:
        classes: the name of each value of ``pred_classes``.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        *,
        device: str | torch.device = "auto",
        threshold: float = 0.0,
        precision: str = "auto",
        proposals_from: str | Path | None = None,
        compile: bool = False,
    ) -> None:
        check_threshold(threshold)
        self.detector = load_runner(Checkpoint.load(checkpoint), device, precision, compile)
        self.classes, self.threshold = self.detector.spec.classes, threshold
        if self.detector.spec.needs_proposals != (proposals_from is not None):
            raise UserError(f"{checkpoint}: give --proposals-from CHECKPOINT for Fast R-CNN, and for no other model.")
        self.proposer = None
        if proposals_from is not None:
            self.proposer = load_runner(Checkpoint.load(proposals_from).first_stage(), device, precision)

    def __call__(self, picture: Picture, guidance: bool = False) -> dict[str, Any]:
        """Detect in a file, a PIL image, or a uint8 BGR array ``(H, W, 3)`` as ``DefaultPredictor`` takes."""
        return self.run([self.prepare(picture)], guidance)[0]

    def batch(self, pictures: Iterable[Picture], guidance: bool = False) -> list[dict[str, Any]]:
        """The same results as calling on each picture, faster."""
        if isinstance(pictures, str | Path):
            raise UserError(f"batch() takes a list of pictures, and got the one path {pictures}.")
        return [result for inputs in windows(self.prepare, pictures) for result in self.run(inputs, guidance)]

    def prepare(self, picture: Picture) -> Input:
        """Decode and shrink one picture; safe on any thread."""
        if isinstance(picture, str | Path | Image.Image):
            return self.detector.spec.preprocessor(self.detector.spec.preprocessor.read(picture))
        array = isinstance(picture, np.ndarray)
        if not (array and picture.dtype == np.uint8 and picture.shape[2:] == (3,) and picture.size):
            got = f"a {picture.dtype} array of shape {picture.shape}" if array else type(picture).__name__
            raise UserError(f"Give a path, a PIL image or a uint8 BGR array of shape (H, W, 3), not {got}.")
        return self.detector.spec.preprocessor(picture[:, :, ::-1])

    def run(self, inputs: Sequence[Input], guidance: bool = False) -> list[dict[str, Any]]:
        """The results for prepared pictures, in their order."""
        results: dict[int, dict[str, Any]] = {}
        for batch in self.detector.batches([item["input_size"] for item in inputs]):
            placed = to_device([inputs[position] for position in batch], self.detector.runtime.device)
            if self.proposer is not None:
                self._add_proposals(placed, self.proposer)
            results.update(zip(batch, self.detector(placed, guidance), strict=True))
        for result in results.values():
            key = found_key(result)
            result[key] = result[key][as_detections(result).scores >= self.threshold]
        return [results[position] for position in range(len(inputs))]

    def _add_proposals(self, inputs: list[Input], proposer: InferenceRunner) -> None:
        """The proposer sees the same pixels, and with no original size given answers in their coordinates."""
        same_order = proposer.spec.preprocessor.input_format == self.detector.spec.preprocessor.input_format
        found = proposer([{"image": item["image"] if same_order else item["image"].flip(0)} for item in inputs])
        for item, output in zip(inputs, found, strict=True):
            item["proposals"] = output["proposals"][: self.detector.spec.test_proposals]
