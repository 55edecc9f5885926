"""Our ONNX files, and what their metadata says. See docs/deployment.md."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint.info import ModelInfo
from ..config.settings import MAX_SIZE
from ..data.pixel_rules import FULL_RANGE
from ..utils.console import logger
from ..utils.errors import UserError, first_line
from ..utils.outputs import has_broken_seal
from ..utils.text import printable
from .engines import INPUT, INT8_VIT, OUTPUTS, require

INFO = "guided_atss"  # the entry that holds a ``ModelInfo``. The others are for users' programs.
RESIZE_RULE = (
    "scale = min(size / shorter side, max_size / longer side); each side becomes int(side * scale + 0.5), "
    "by antialiased bilinear interpolation. Boxes are x1, y1, x2, y2 in pixels of the resized image."
)


def is_onnx(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def metadata_of(info: ModelInfo, threshold: float, padding: list[int]) -> dict[str, str]:
    return {
        "classes": json.dumps(info.output_classes),
        "category_ids": json.dumps(info.output_ids),
        "size": str(info.size),
        "max_size": str(info.max_size),
        "threshold": str(threshold),
        "pixel_rule": info.pixel_rule,
        "padding": json.dumps(padding),
        "resize": RESIZE_RULE,
        INFO: json.dumps(dataclasses.asdict(info)),
    }


@dataclass(frozen=True)
class OnnxFile:
    name: str  # for messages
    content: bytes
    info: ModelInfo
    threshold: float  # it reports no lower score
    fixed_size: tuple[int, int] | None  # the height and width of its input, unless it takes any
    padding: tuple[int, ...] | None  # the colour that fills the rest. Files checked only in ONNX Runtime have none.
    int8_vit: bool

    @classmethod
    def load(cls, path: str | Path) -> "OnnxFile":
        if not Path(path).is_file():
            raise UserError(f"{path}: no such file. Write one with `guided-atss export`.")
        return cls.of(Path(path).read_bytes(), str(path))

    @classmethod
    def of(cls, content: bytes, name: str) -> "OnnxFile":
        require("Running an ONNX file", "onnx")
        import onnx

        try:
            if not content or content.startswith(b"version https://git-lfs"):
                raise ValueError("it is a pointer of Git LFS; run `git lfs pull`" if content else "it is empty")
            if has_broken_seal(content):  # a tool that edits the model writes the seal elsewhere
                raise ValueError("its bytes do not match its checksum")
            model = onnx.ModelProto.FromString(content)
            entries = {entry.key: entry.value for entry in model.metadata_props}
            names = [value.name for value in (*model.graph.input, *model.graph.output)]
            if names != [INPUT, *OUTPUTS] or "resize" not in entries:
                raise ValueError("it has other inputs, outputs or metadata")
            if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
                raise ValueError("its weights are in other files")
            slots = model.graph.output[0].type.tensor_type.shape.dim[1].dim_value
            _, height, width, _ = (axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim)
            padding = tuple(bytes(json.loads(entries["padding"]))) if "padding" in entries else None
            if padding is not None and len(padding) != 3:
                raise ValueError("padding must be three numbers")
            threshold, fixed_size = float(entries.get("threshold", 0)), (height, width) if height and width else None
            return cls(name, content, _info_in(entries, slots), threshold, fixed_size, padding, INT8_VIT in entries)
        except Exception as error:  # damaged input can raise nearly anything
            fault = printable(first_line(error)).rstrip(".")
            raise UserError(f"{name}: damaged, or not written by `guided-atss export` ({fault}).") from None

    def warn_if_above(self, min_score: float) -> None:
        if min_score < self.threshold:
            logger.warning(
                f"{self.name} was exported with --threshold {self.threshold:g}, so lower scores are missing."
            )

    def overridden(self, overrides: Iterable[str]) -> "OnnxFile":
        """With ``key=value`` changes to the sizes and to ``one_label``. All else is part of the graph."""
        sizes, info = {}, self.info
        for override in overrides:
            key, _, value = override.partition("=")
            if key == "data.one_label" and value.lower() in ("true", "false"):
                info = dataclasses.replace(info, one_label=value.lower() == "true")
                continue
            if key not in ("data.size", "data.max_size"):
                raise UserError(f"{key} cannot be changed in an ONNX file. Give the override to `guided-atss export`.")
            if self.fixed_size:
                raise UserError(f"{self.name} has a fixed size. Export it again, with another --fixed-size or none.")
            if not (value.isdecimal() and 32 <= int(value) <= MAX_SIZE):
                raise UserError(f"{key} is {value}. Give a whole number from 32 to {MAX_SIZE}.")
            sizes[key] = int(value)
        size = sizes.get("data.size", self.info.size)
        max_size = sizes.get("data.max_size", min(MAX_SIZE, round(self.info.max_size * size / self.info.size)))
        return dataclasses.replace(self, info=dataclasses.replace(info, size=size, max_size=max_size))


def _info_in(entries: Mapping[str, str], slots: int) -> ModelInfo:
    if INFO in entries:
        return ModelInfo(**json.loads(entries[INFO]))
    values = (json.loads(entries[key]) for key in ("classes", "category_ids", "size", "max_size"))
    return ModelInfo(*values, pixel_rule=entries.get("pixel_rule", FULL_RANGE), max_detections=slots or 100)  # type: ignore[misc]
