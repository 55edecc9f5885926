"""Running one of our ONNX files, with NumPy and Pillow round it."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from ..checkpoint.info import ModelInfo
from ..evaluation.detections import Detections
from ..utils.errors import UserError, first_line
from .base import Input, Runner, Size
from .engines import RUNTIMES, fastest_runtime, open_session, require
from .onnx_file import OnnxFile


class OnnxRunner(Runner):
    def __init__(self, file: OnnxFile, runtime: str = "auto", device: object = "auto", precision: str = "auto") -> None:
        if str(device) not in ("auto", "cpu"):
            raise UserError(f"An ONNX file runs on the CPU here. For the device '{device}', give the checkpoint.")
        if precision not in ("auto", "float32"):
            raise UserError(f"An ONNX file has the precision of its export. For {precision}, give the checkpoint.")
        if runtime not in ("auto", *RUNTIMES):
            raise UserError(f"The runtime '{runtime}' is unknown. Choose auto, {' or '.join(RUNTIMES)}.")
        if runtime == "auto":
            runtime = fastest_runtime(file.int8_vit) if file.padding else "onnxruntime"
        require("Running an ONNX file", runtime)
        self.file, self.runtime, self.fixed_size = file, runtime, file.fixed_size
        try:
            self.session = open_session(file.content, runtime)
        except Exception as error:  # each library has its own kinds
            raise UserError(f"{file.name}: {runtime} cannot load it ({first_line(error)}). Export it again.") from None

    @property
    def info(self) -> ModelInfo:
        return self.file.info

    def prepare(self, rgb: np.ndarray, size: Size | None = None) -> Input:
        height, width = rgb.shape[:2]
        size, canvas = size or self.info.input_size(height, width), self.fixed_size
        if canvas and (size[0] > canvas[0] or size[1] > canvas[1]):
            scale = min(canvas[0] / height, canvas[1] / width)
            size = max(1, round(height * scale)), max(1, round(width * scale))
        if size != (height, width):
            rgb = np.asarray(Image.fromarray(rgb).resize(size[::-1], Image.Resampling.BILINEAR))
        if canvas and size != canvas:
            resized, rgb = rgb, np.full((*canvas, 3), self.file.padding or 0, np.uint8)
            rgb[: size[0], : size[1]] = resized
        return {"image": np.ascontiguousarray(rgb), "height": height, "width": width, "input_size": size}

    def detect(self, inputs: Sequence[Input], guidance: bool = False) -> list[Detections]:
        if guidance:
            raise UserError("An ONNX file does not give its guided anchors. Give the checkpoint.")
        return list(map(self._detect, inputs))  # a CPU gains nothing from batches

    def _detect(self, item: Input) -> Detections:
        image, size = item["image"], (item["height"], item["width"])
        *fields, (count,) = self.session(image[None])
        boxes, scores, classes = (field[0, :count] for field in fields)
        if classes.max(initial=0) >= len(self.info.output_classes):
            raise UserError(f"{self.file.name} detects more classes than its metadata names. Export it again.")
        extent = np.array(size[::-1] * 2, np.float32)
        boxes = np.minimum(boxes * (extent / np.array(item["input_size"][::-1] * 2, np.float32)), extent)
        found = Detections(boxes, scores, classes, size, are_proposals=self.info.only_proposes)
        return found.limited_to(self.info.max_detections)[(boxes[:, 2:] > boxes[:, :2]).all(1)]
