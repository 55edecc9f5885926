"""What a checkpoint's model, an ONNX file and the options round them have in common. It needs no PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..checkpoint.info import ModelInfo
from ..data.images import read_image
from ..evaluation.detections import Detections
from ..utils.console import progress_bar
from .streaming import windows

if TYPE_CHECKING:
    from ..evaluation.coco import Evaluator

Input = dict[str, Any]  # one prepared image, whose keys are its runner's own affair. See ``keeps_photos``.
Size = tuple[int, int]  # height and width


class Runner(ABC):
    """Detects in RGB arrays.

    Attributes:
        keeps_photos: a prepared image holds all the pixels of its photo. If not, its "height" and "width" are the
            size to answer in, and may be changed.
        fixed_size: that of the model's input, if it takes only one.
        has_guidance: ``detect`` can also give guided anchors.
    """

    keeps_photos = False
    fixed_size: Size | None = None

    @property
    @abstractmethod
    def info(self) -> ModelInfo: ...

    @property
    def has_guidance(self) -> bool:
        return False

    @property
    def settings(self) -> list:
        """As plain values, all that overrides may have changed."""
        return [self.info.size, self.info.max_size]

    def may_drop_below(self, min_score: float) -> None:  # noqa: B027
        """Allows ``detect`` to leave out lower scores, which may save work. A wrapper needs them for merging."""

    @abstractmethod
    def prepare(self, rgb: np.ndarray, size: Size | None = None) -> Input:
        """Resize an ``(H, W, 3)`` image to ``size``, by default ``info.input_size``. Safe on any thread."""

    @abstractmethod
    def detect(self, inputs: Sequence[Input], guidance: bool = False) -> list[Detections]:
        """For any number of prepared images of any sizes, in the pixels that ``prepare`` was given."""

    def outputs(self, records: Sequence[dict], guidance: bool = False) -> Iterator[tuple[dict, dict[str, Any]]]:
        """Each record with its dict of outputs, in any order. Guidance comes only where there is any."""
        from detectron2.utils import comm

        def prepare(record: dict) -> tuple[dict, Input]:
            return record, self.prepare(read_image(record["file_name"], self.info.pixel_rule))

        def held_pixels(record: dict) -> int:
            return record["height"] * record["width"] if self.keeps_photos else 0

        with progress_bar(comm.is_main_process()) as bar:
            task = bar.add_task("Detecting", total=len(records))
            for window in windows(prepare, records, held_pixels):
                found = self.detect([item for _, item in window], guidance and self.has_guidance)
                yield from ((record, own.output()) for (record, _), own in zip(window, found, strict=True))
                bar.advance(task, len(window))

    def detection_limit(self, records: Sequence[dict]) -> int:
        """How many detections one of these images may get."""
        return self.info.max_detections

    def score(
        self, records: Sequence[dict], category_ids: Sequence | None = None, output_dir: Path | None = None
    ) -> tuple[dict[str, dict], "Evaluator"]:
        """The scores, the same in every process, and the evaluator that holds the detections in the main one."""
        from detectron2.utils import comm

        from ..evaluation.coco import Evaluator

        evaluator = Evaluator(
            records,
            self.info.classes,
            max_detections=self.detection_limit(records),
            category_ids=category_ids or self.info.category_ids,
            output_dir=output_dir,
        )
        for record, output in self.outputs(records[comm.get_rank() :: comm.get_world_size()], guidance=True):
            evaluator.process([record], [output])
        return comm.all_gather(evaluator.evaluate())[0], evaluator


class Wrapper(Runner):
    """An option, such as tiles, as a runner round another. Override ``detect``, and ``prepare`` if it differs."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.keeps_photos = self.keeps_photos or runner.keeps_photos

    @property
    def info(self) -> ModelInfo:
        return self.runner.info

    def prepare(self, rgb: np.ndarray, size: Size | None = None) -> Input:
        return self.runner.prepare(rgb, size)
