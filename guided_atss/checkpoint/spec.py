"""What a checkpoint says about itself: the model to build, how to prepare its input, and the names of its classes.

A spec is plain data and may be untrusted. Building one calls only allowed parts, and expands no "${...}".
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from detectron2.data.transforms import RandomFlip
from omegaconf import DictConfig, OmegaConf, SCMode
from torch import nn

from ..config.allowlist import Parts, model_parts, name_of
from ..config.nodes import TARGET, as_config, build, from_plain, to_plain
from ..config.overrides import apply_overrides, literal, target_of
from ..config.passes import DEFAULT_PASSES, unflipped
from ..config.settings import DataSettings, read_settings
from ..config.upgrade import upgrade_model
from ..data.inputs import Preprocessor
from ..data.pixel_rules import CONTENT, FULL_RANGE
from ..data.views import Tiling
from ..modeling.meta_arch.base import DEFAULT_INPUT_FORMAT, PIXEL_KEYS, DetectorBase
from ..utils.console import logger
from ..utils.errors import UserError
from .info import ModelInfo, is_list_of
from .limits import MAX_INTEGER, check_plain

_LIMIT_KEYS = ("max_detections", "test_topk_per_image")  # our selector's, and Detectron2's box predictor's


@dataclass
class ModelSpec:
    model: dict[str, Any]  # a LazyConfig node as plain values, with a name for each "_target_"
    classes: list[str]
    category_ids: list[int | str]  # the user's id of each class
    size: int
    max_size: int
    test_proposals: int = 1000  # how many stored proposals Fast R-CNN takes per image
    pixel_rule: str = FULL_RANGE  # how deep and four-band images are read; the default is for files that name none
    tile: int | None = None  # it was trained on tiles of this shorter side, and so predicts in them
    one_label: bool = False  # predictions give an object one class
    shared_classes: list[list[int]] = field(default_factory=list)  # except for these pairs
    test_passes: list[dict] = field(default_factory=list)  # of --augment; with none, the default ones
    own_parts: Parts = field(default_factory=dict, compare=False, repr=False)  # of its config; never stored

    def __post_init__(self) -> None:
        check_plain(self.model)
        if not (isinstance(self.model, dict) and TARGET in self.model):
            raise UserError("model names no class to build.")
        if not (type(self.test_proposals) is int and 1 <= self.test_proposals <= MAX_INTEGER):
            raise UserError(f"test_proposals must be a whole number from 1 to {MAX_INTEGER}.")
        for key in PIXEL_KEYS:
            if (values := self.model.get(key)) is not None and not (
                is_list_of(values, int, float) and len(values) == 3
            ):
                raise UserError(f"model.{key} must be three numbers, or null.")
        for node, key in self._limits():
            if type(node[key]) is not int:
                raise UserError(f"The model's {key} must be a whole number.")
        ModelInfo.of(self)  # which checks the rest

    @classmethod
    def of(cls, model: DictConfig, data: DataSettings, classes: list[str], category_ids: list) -> "ModelSpec":
        """Describe a config's model, with as many outputs as there are classes. Its config is trusted for its parts."""
        own_parts: dict[str, Callable] = {}

        def name(part: Any) -> Any:
            part = target_of({TARGET: part})
            if not hasattr(part, "__qualname__"):
                return part
            own_parts[name_of(part)] = part
            return name_of(part)

        plain = _plain(model, name)
        upgrade_model(plain)
        if isinstance(kind := target_of(model), type) and issubclass(kind, DetectorBase):
            plain.setdefault("input_format", DEFAULT_INPUT_FORMAT)
        for node in _detection_nodes(plain):
            if "num_classes" in node:
                node["num_classes"] = len(classes)
        sizes = data.size, data.max_size, data.test_proposals
        options: dict[str, Any] = dict(pixel_rule=CONTENT, tile=data.tile or None, one_label=data.one_label)
        passes = data.test_passes or ([] if any(map(_mirrors, data.augmentations)) else unflipped(DEFAULT_PASSES))
        return cls(plain, list(classes), list(category_ids), *sizes, **options, test_passes=passes, own_parts=own_parts)

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "own_parts"}

    @property
    def parts(self) -> Parts:
        return {**model_parts(), **self.own_parts}

    @property
    def input_format(self) -> str:
        return self.model.get("input_format") or "BGR"  # only Detectron2's own models may name none

    @property
    def info(self) -> ModelInfo:
        return ModelInfo.of(self)

    @property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(self.size, self.max_size, self.input_format, self.pixel_rule)

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.tile, self.size, self.max_size)

    @property
    def needs_proposals(self) -> bool:
        return takes_stored_proposals(self.model)

    @property
    def only_proposes(self) -> bool:
        return "proposal_generator" in self.model and not self.model.get("roi_heads")

    @property
    def has_masks(self) -> bool:
        heads = self.model.get("roi_heads")
        return isinstance(heads, dict) and bool(heads.get("mask_head"))

    @property
    def max_detections(self) -> int:
        return max((node[key] for node, key in self._limits()), default=100)

    def raise_detection_limit(self, records: Iterable[dict], tile: int | None = None) -> None:
        """Where an image or a tile has more objects than the model may report, raise its limit to twice that."""
        most = max(map(Tiling(tile, self.size, self.max_size).most_objects, records), default=0)
        for node, key in self._limits():
            if most > node[key]:
                node[key] = 100 * math.ceil(2 * most / 100)
                logger.info(
                    f"{'A tile' if tile else 'An image'} has {most} objects, so the model reports up to {node[key]}."
                )
                for stage in filter(None, [self.model, self.model.get("proposal_generator")]):
                    _widen_selector(stage.get("selector"), node[key], proposals=stage is not self.model)

    def overridden(self, overrides: Iterable[str]) -> "ModelSpec":
        """With ``key=value`` changes under ``model``, or to those of its settings that a config has under ``data``."""
        data = {key: getattr(self, key) for key in ("size", "max_size", "test_proposals", "test_passes", "one_label")}
        cfg = as_config({"model": from_plain(self.model, self.parts, literal), "data": data})
        apply_overrides(cfg, overrides)
        model = _plain(cfg.model, lambda part: name_of(part) if callable(part) else part)
        settings = read_settings(DataSettings, cfg)
        return dataclasses.replace(self, model=model, **{key: getattr(settings, key) for key in data})

    def build(self) -> nn.Module:
        parts = self.parts
        model = build(from_plain(self.model, parts), parts, "model")  # an unknown name is refused before any call
        if not isinstance(model, nn.Module):
            raise UserError(f"model is a {type(model).__name__}, which is not a network.")
        return model

    def _limits(self) -> Iterator[tuple[dict, str]]:
        return ((node, key) for node in _detection_nodes(self.model) for key in _LIMIT_KEYS if key in node)


def takes_stored_proposals(model: Mapping) -> bool:
    """Fast R-CNN: two stages, less the first."""
    return model.get("proposal_generator", {}) is None


def _mirrors(augmentation: Any) -> bool:
    """Whether this node of ``data.augmentations`` flips left and right."""
    is_flip = isinstance(augmentation, Mapping) and target_of(augmentation) is RandomFlip
    return is_flip and augmentation.get("horizontal", True)


def _widen_selector(selector: dict | None, detections: int, proposals: bool) -> None:
    """More detections need more proposals, and both need more candidates."""
    if selector is not None:
        if proposals:
            selector["max_detections"] = max(selector.get("max_detections", 0), 2 * detections)
        if selector.get("candidates"):
            selector["candidates"] = max(selector["candidates"], 10 * detections)


def _detection_nodes(node: Any) -> Iterator[dict]:
    """Every dict in a model, except in its backbone and proposal generator, whose classes are not the data's."""
    if isinstance(node, dict):
        yield node
        node = [value for key, value in node.items() if key not in ("backbone", "proposal_generator")]
    if isinstance(node, list):
        for child in node:
            yield from _detection_nodes(child)


def _plain(model: DictConfig, name: Callable[[Any], Any]) -> dict[str, Any]:
    return to_plain(OmegaConf.to_container(model, resolve=True, structured_config_mode=SCMode.INSTANTIATE), name)
