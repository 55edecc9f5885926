"""What a checkpoint says about itself: the model to build, how to prepare its input, and the names of its classes.

A description is plain data and may come from a stranger. Building one calls only the classes listed here and those
passed to ``allow``; nothing is imported by name, and no "${...}" is expanded.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from detectron2 import modeling as d2
from detectron2.layers import ShapeSpec
from detectron2.modeling import (
    anchor_generator,
    backbone,
    box_regression,
    matcher,
    poolers,
    proposal_generator,
    roi_heads,
)
from detectron2.utils.registry import locate
from omegaconf import DictConfig, OmegaConf
from torch import nn

from .. import modeling
from ..config.overrides import apply_overrides, literal
from ..config.settings import DataSettings, read_settings
from ..data.inputs import Preprocessor
from ..errors import UserError

Target = TypeVar("Target", bound=Callable)

_DETECTRON2_PARTS = (
    ShapeSpec,
    d2.GeneralizedRCNN,
    d2.ProposalNetwork,
    d2.FPN,
    d2.ResNet,
    d2.ResNet.make_default_stages,
    d2.ResNet.make_stage,
    backbone.BasicStem,
    backbone.fpn.LastLevelMaxPool,
    backbone.fpn.LastLevelP6P7,
    backbone.RegNet,
    anchor_generator.DefaultAnchorGenerator,
    box_regression.Box2BoxTransform,
    matcher.Matcher,
    poolers.ROIPooler,
    proposal_generator.RPN,
    proposal_generator.StandardRPNHead,
    roi_heads.CascadeROIHeads,
    roi_heads.FastRCNNConvFCHead,
    roi_heads.FastRCNNOutputLayers,
    roi_heads.MaskRCNNConvUpsampleHead,
    roi_heads.StandardROIHeads,
)
_LIMIT_KEYS = ("max_detections", "test_topk_per_image")  # our selector's, and Detectron2's box predictor's


def name_of(target: Any) -> str:
    if getattr(modeling, target.__qualname__, None) is target:
        return f"{modeling.__name__}.{target.__qualname__}"  # stays true when files move
    return f"{target.__module__}.{target.__qualname__}"


_OUR_PARTS = [part for name in modeling.__all__ if isinstance(part := getattr(modeling, name), type)]
_allowed: dict[str, Callable] = {name_of(part): part for part in (*_OUR_PARTS, *_DETECTRON2_PARTS)}


def allow(target: Target) -> Target:
    """Let checkpoints build this class of yours. It also works as a decorator."""
    _allowed[name_of(target)] = target
    return target


@dataclass
class Description:
    model: dict[str, Any]  # a LazyConfig node as plain values, with a name for each "_target_"
    classes: list[str]
    category_ids: list[int | str]  # the user's id of each class
    size: int
    max_size: int
    test_proposals: int = 1000  # how many stored proposals Fast R-CNN takes per image

    @classmethod
    def of(cls, model: DictConfig, data: DataSettings, classes: list[str], category_ids: list) -> "Description":
        """Describe a config's model, with as many outputs as there are classes. Its config vouches for its parts."""
        plain = _plain(OmegaConf.to_container(model, resolve=True), "model")
        for node in _detection_nodes(plain):
            if "num_classes" in node:
                node["num_classes"] = len(classes)
        return cls(plain, list(classes), list(category_ids), data.size, data.max_size, data.test_proposals)

    @property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(self.size, self.max_size, self.model.get("input_format") or "BGR")

    @property
    def needs_proposals(self) -> bool:
        return self.model.get("proposal_generator", {}) is None

    @property
    def max_detections(self) -> int:
        return max((node[key] for node, key in self._limits()), default=100)

    def make_room_for(self, records: Iterable[dict]) -> None:
        """Where an image has more objects than the model may report, raise its limit to twice their number."""
        most = max((len(record["annotations"]) for record in records), default=0)
        for node, key in self._limits():
            if most > node[key]:
                node[key] = 100 * math.ceil(2 * most / 100)
                for stage in filter(None, [self.model, self.model.get("proposal_generator")]):
                    _widen_selector(stage.get("selector"), node[key], proposals=stage is not self.model)

    def overridden(self, overrides: Iterable[str]) -> "Description":
        """With ``key=value`` changes under ``model``, or to the sizes and ``test_proposals`` under ``data``."""
        data = {key: getattr(self, key) for key in ("size", "max_size", "test_proposals")}
        cfg = DictConfig({"model": _with_targets(self.model), "data": data}, flags={"allow_objects": True})
        apply_overrides(cfg, overrides)
        return self.of(cfg.model, read_settings(DataSettings, cfg), self.classes, self.category_ids)

    def build(self) -> nn.Module:
        _with_targets(self.model)  # refuses an unknown name before anything is built
        return _build(self.model, "model")

    def _limits(self) -> Iterator[tuple[dict, str]]:
        return ((node, key) for node in _detection_nodes(self.model) for key in _LIMIT_KEYS if key in node)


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
    for child in node if isinstance(node, list) else ():
        yield from _detection_nodes(child)


def _plain(value: Any, key: str) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {"_target_": type(value), **dataclasses.asdict(value)}
    if isinstance(value, Mapping):
        plain = {name: _plain(child, f"{key}.{name}") for name, child in value.items() if name != "_target_"}
        if target := value.get("_target_"):
            plain["_target_"] = name_of(allow(locate(target) if isinstance(target, str) else target))
        return plain
    if isinstance(value, list | tuple):
        return [_plain(child, f"{key}.{number}") for number, child in enumerate(value)]
    if value is not None and type(value) not in (bool, int, float, str):
        raise UserError(f"{key} is a {type(value).__name__}, which a checkpoint cannot store. Write it as L(...)(...).")
    return value


def _with_targets(node: Any) -> Any:
    """The node as a config would hold it: classes in place of their names, and all text literal."""
    if isinstance(node, dict):
        return {key: _lookup(value) if key == "_target_" else _with_targets(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_with_targets(child) for child in node]
    return literal(node) if isinstance(node, str) else node


def _lookup(name: Any) -> Callable:
    if not isinstance(name, str) or name not in _allowed:
        raise UserError(
            f"The checkpoint's model needs {name!r}, which is not a model part of guided_atss or Detectron2. "
            "If it is yours or you trust it, import it and pass it to guided_atss.allow() first."
        )
    return _allowed[name]


def _build(node: Any, key: str) -> Any:
    if isinstance(node, list):
        return [_build(child, f"{key}.{number}") for number, child in enumerate(node)]
    if not isinstance(node, dict):
        return node
    arguments = {name: _build(child, f"{key}.{name}") for name, child in node.items() if name != "_target_"}
    if "_target_" not in node:
        return arguments
    try:
        return _lookup(node["_target_"])(**arguments)
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{key} cannot be built: {error}") from error
