"""What a checkpoint says about itself: the model to build, how to prepare its input, and the names of its classes.

A description is plain data and may come from a stranger. Building one calls only the classes listed here, those
passed to ``allow``, and the parts of this process's own configs. Nothing is imported by name, and no "${...}" is
expanded.
"""

import dataclasses
import math
import re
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
from omegaconf import DictConfig, OmegaConf, SCMode
from torch import nn

from .. import modeling
from ..config.overrides import apply_overrides
from ..config.settings import MAX_SIZE, DataSettings, read_settings
from ..data.inputs import Preprocessor
from ..data.pixel_rules import CONTENT, FULL_RANGE, PIXEL_RULES
from ..utils.console import logger
from ..utils.errors import UserError
from ..utils.text import printable
from .limits import MAX_INTEGER, MAX_LENGTH, check_plain

Target = TypeVar("Target", bound=Callable)

_DETECTRON2_PARTS = (
    ShapeSpec,
    d2.GeneralizedRCNN,
    d2.ProposalNetwork,
    d2.FPN,
    d2.ResNet,
    d2.ResNet.make_default_stages,
    backbone.BasicStem,
    backbone.fpn.LastLevelMaxPool,
    backbone.fpn.LastLevelP6P7,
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
    module, name = target.__module__, target.__qualname__
    if getattr(modeling, name, None) is target:
        module = modeling.__name__  # stays true when files move
    return f"{module}.{name}"


_OUR_PARTS = [part for name in modeling.__all__ if isinstance(part := getattr(modeling, name), type)]
_allowed: dict[str, Callable] = {name_of(part): part for part in (*_OUR_PARTS, *_DETECTRON2_PARTS)}
_trusted: dict[str, Callable] = {}  # by ``_outline``: a config's other parts, with the very text that it gives them


def allow(target: Target) -> Target:
    """Let checkpoints build this class of yours. It also works as a decorator."""
    _allowed[name_of(target)] = target
    return target


@dataclass
class ModelSpec:
    model: dict[str, Any]  # a LazyConfig node as plain values, with a name for each "_target_"
    classes: list[str]
    category_ids: list[int | str]  # the user's id of each class
    size: int
    max_size: int
    test_proposals: int = 1000  # how many stored proposals Fast R-CNN takes per image
    pixel_rule: str = FULL_RANGE  # how deep and four-band images are read; the default is for files that name none

    def __post_init__(self) -> None:
        check_plain(self.model)
        if not (isinstance(self.model, dict) and "_target_" in self.model):
            raise UserError("model names no class to build.")
        if not (_list_of(self.classes, str) and _list_of(self.category_ids, int, str)):
            raise UserError("classes must be a list of names, and category_ids one of numbers or names.")
        if len(self.classes) != len(self.category_ids):
            raise UserError(f"There are {len(self.classes)} classes and {len(self.category_ids)} category_ids.")
        for key, most in ("size", MAX_SIZE), ("max_size", MAX_SIZE), ("test_proposals", MAX_INTEGER):
            if not (type(value := getattr(self, key)) is int and 1 <= value <= most):
                raise UserError(f"{key} must be a whole number from 1 to {most}.")
        if self.pixel_rule not in PIXEL_RULES:
            raise UserError(f"pixel_rule must be one of {', '.join(PIXEL_RULES)}.")
        for node, key in self._limits():
            if type(node[key]) is not int:
                raise UserError(f"The model's {key} must be a whole number.")

    @classmethod
    def of(cls, model: DictConfig, data: DataSettings, classes: list[str], category_ids: list) -> "ModelSpec":
        """Describe a config's model, with as many outputs as there are classes. Its config is trusted for its parts."""
        values = OmegaConf.to_container(model, resolve=True, structured_config_mode=SCMode.INSTANTIATE)
        plain = _plain(values, trust=True)
        for node in _detection_nodes(plain):
            if "num_classes" in node:
                node["num_classes"] = len(classes)
        return cls(plain, list(classes), list(category_ids), data.size, data.max_size, data.test_proposals, CONTENT)

    @property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(self.size, self.max_size, self.model.get("input_format") or "BGR", self.pixel_rule)

    @property
    def needs_proposals(self) -> bool:
        return self.model.get("proposal_generator", {}) is None

    @property
    def max_detections(self) -> int:
        return max((node[key] for node, key in self._limits()), default=100)

    def raise_detection_limit(self, records: Iterable[dict]) -> None:
        """Where an image has more objects than the model may report, raise its limit to twice their number."""
        most = max((len(record["annotations"]) for record in records), default=0)
        for node, key in self._limits():
            if most > node[key]:
                node[key] = 100 * math.ceil(2 * most / 100)
                logger.info(f"An image has {most} objects, so the model reports up to {node[key]}.")
                for stage in filter(None, [self.model, self.model.get("proposal_generator")]):
                    _widen_selector(stage.get("selector"), node[key], proposals=stage is not self.model)

    def overridden(self, overrides: Iterable[str]) -> "ModelSpec":
        """With ``key=value`` changes under ``model``, or to the sizes and ``test_proposals`` under ``data``."""
        data = {key: getattr(self, key) for key in ("size", "max_size", "test_proposals")}
        texts: dict[str, str] = {}
        cfg = DictConfig({"model": _as_config(self.model, texts), "data": data}, flags={"allow_objects": True})
        apply_overrides(cfg, overrides)
        model = _with_texts(_plain(OmegaConf.to_container(cfg.model, resolve=True), trust=False), texts)
        settings = read_settings(DataSettings, cfg)
        return dataclasses.replace(self, model=model, **{key: getattr(settings, key) for key in data})

    def build(self) -> nn.Module:
        _as_config(self.model, {})  # refuses an unknown name before anything is built
        model = _build(self.model, "model")
        if not isinstance(model, nn.Module):
            raise UserError(f"model is a {type(model).__name__}, which is not a network.")
        return model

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


def _list_of(values: Any, *kinds: type) -> bool:
    return isinstance(values, list) and all(type(value) in kinds and len(str(value)) <= MAX_LENGTH for value in values)


def _plain(value: Any, trust: bool) -> Any:
    """A config's values with names for classes. Only a trusted config may import one, or add to what is built."""
    if isinstance(value, ShapeSpec):  # Detectron2's own configs hold these as objects
        value = {
            "_target_": ShapeSpec,
            **{key: getattr(value, key) for key in ("channels", "height", "width", "stride")},
        }
    if isinstance(value, list | tuple):
        return [_plain(child, trust) for child in value]
    if not isinstance(value, Mapping):
        return value
    plain = {name: _plain(child, trust) for name, child in value.items() if name != "_target_"}
    if target := value.get("_target_"):
        target = locate(target) if trust and isinstance(target, str) else target
        plain["_target_"] = name_of(target) if callable(target) else target
        if trust and _allowed.get(plain["_target_"]) is not target:
            _trusted[_outline(plain)] = target
    return plain


def _outline(node: Any) -> str:
    """A node as text, without its numbers: those follow the data, and can name no file, address or code."""
    if isinstance(node, dict):
        return f"{{{', '.join(sorted(f'{key!r}: {_outline(child)}' for key, child in node.items()))}}}"
    if isinstance(node, list):
        return f"[{', '.join(map(_outline, node))}]"
    return repr(node) if isinstance(node, str) else ""


def _as_config(node: Any, texts: dict[str, str]) -> Any:
    """The node with classes in place of their names. Text that a config might act on waits in ``texts`` instead."""
    if isinstance(node, dict):
        config = {key: _as_config(child, texts) for key, child in node.items() if key != "_target_"}
        if "_target_" in node:
            target = _lookup(node)
            # OmegaConf would take a dataclass for a schema.
            config["_target_"] = name_of(target) if dataclasses.is_dataclass(target) else target
        return config
    if isinstance(node, list):
        return [_as_config(child, texts) for child in node]
    if isinstance(node, str) and not re.fullmatch(r"\w*", node):
        texts[stand_in := f"<text {len(texts)}>"] = node
        return stand_in
    return node


def _with_texts(node: Any, texts: dict[str, str]) -> Any:
    if isinstance(node, dict):
        return {key: _with_texts(child, texts) for key, child in node.items()}
    if isinstance(node, list):
        return [_with_texts(child, texts) for child in node]
    return texts.get(node, node) if isinstance(node, str) else node


def _lookup(node: dict) -> Callable:
    name = node["_target_"]
    if target := isinstance(name, str) and (_allowed.get(name) or _trusted.get(_outline(node))):
        return target
    raise UserError(
        f"The checkpoint's model needs {name!r:.200}, which is not a model part of guided_atss or Detectron2. "
        "If it is yours or you trust it, import it and pass it to guided_atss.allow() first."
    )


def _build(node: Any, key: str) -> Any:
    if isinstance(node, list):
        return [_build(child, f"{key}.{number}") for number, child in enumerate(node)]
    if not isinstance(node, dict):
        return node
    arguments = {name: _build(child, f"{key}.{name}") for name, child in node.items() if name != "_target_"}
    if "_target_" not in node:
        return arguments
    try:
        return _lookup(node)(**arguments)
    except UserError:
        raise
    except Exception as error:  # ill-typed arguments can raise nearly anything
        raise UserError(f"{key} cannot be built: {printable(str(error)):.500}") from error
