"""What prediction needs to know of a model, which a checkpoint and its ONNX export both remember."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ..config.passes import read_passes
from ..config.settings import MAX_SIZE
from ..data.images import input_size
from ..data.pixel_rules import FULL_RANGE, PIXEL_RULES
from ..evaluation.detections import PROPOSAL_CATEGORY_ID, PROPOSAL_CLASS
from ..utils.errors import UserError

MAX_LENGTH = 1000  # of a stored list or text


@dataclass(frozen=True)
class ModelInfo:
    """Each field is the ``ModelSpec`` attribute of its name. The defaults are for exports that lack an entry."""

    classes: list[str]
    category_ids: list[int | str]
    size: int
    max_size: int
    pixel_rule: str = FULL_RANGE
    max_detections: int = 100
    only_proposes: bool = False
    needs_proposals: bool = False
    has_masks: bool = False
    tile: int | None = None
    one_label: bool = False
    shared_classes: list[list[int]] = dataclasses.field(default_factory=list)
    test_passes: list[dict] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        if not (is_list_of(self.classes, str) and is_list_of(self.category_ids, int, str)):
            raise UserError("classes must be a list of names, and category_ids one of numbers or names.")
        if len(self.classes) != len(self.category_ids):
            raise UserError(f"There are {len(self.classes)} classes and {len(self.category_ids)} category_ids.")
        for key in "size", "max_size":
            if not (type(value := getattr(self, key)) is int and 1 <= value <= MAX_SIZE):
                raise UserError(f"{key} must be a whole number from 1 to {MAX_SIZE}.")
        read_passes(self.test_passes)
        if self.pixel_rule not in PIXEL_RULES:
            raise UserError(f"pixel_rule must be one of {', '.join(PIXEL_RULES)}.")
        for field in dataclasses.fields(self):
            if field.type in (int, bool) and type(getattr(self, field.name)) is not field.type:
                raise UserError(f"{field.name} must be {'a whole number' if field.type is int else 'true or false'}.")
        if not (self.tile is None or type(self.tile) is int):
            raise UserError("tile must be a whole number, or null.")
        if not (isinstance(self.shared_classes, list) and all(is_list_of(pair, int) for pair in self.shared_classes)):
            raise UserError("shared_classes must be a list of pairs of class numbers.")

    @classmethod
    def of(cls, spec: Any) -> "ModelInfo":
        return cls(**{field.name: getattr(spec, field.name) for field in dataclasses.fields(cls)})

    @property
    def output_classes(self) -> list[str]:
        """A proposal network reports one class, whatever its data had."""
        return [PROPOSAL_CLASS] if self.only_proposes else self.classes

    @property
    def output_ids(self) -> list[int | str]:
        return [PROPOSAL_CATEGORY_ID] if self.only_proposes else self.category_ids

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        return input_size(height, width, self.size, self.max_size)


def is_list_of(values: Any, *kinds: type) -> bool:
    return isinstance(values, list) and all(type(value) in kinds and len(str(value)) <= MAX_LENGTH for value in values)
