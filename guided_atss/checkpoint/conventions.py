"""The settings that give weights their meaning. With others, weights load without complaint and detect wrongly."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from ..config.allowlist import Parts
from ..config.nodes import TARGET
from ..config.overrides import argument_defaults
from ..modeling.meta_arch.base import INPUT_KEYS, PIXEL_KEYS, default_pixel_statistics
from ..modeling.roles import layer_prefixes
from ..utils.console import logger
from ..utils.errors import UserError
from .spec import ModelSpec

# Arguments that say how to train or which boxes to report, and so suit any weights.
_FREE = re.compile(
    r"(train_)?selector|criterion|assigner|sampler|threshold|test_\w+|(pre|post)_nms_topk|nms_thresh|min_box_size"
    r"|max_detections_per_image"
)
_BOX_UNITS = re.compile(
    r"(^|\.)((coder|anchor_generator|box2box_transform)(\.|$)|guide(\.shape(\.unit)?)?$|head\.shared_tower$)"
)
_ADAPTION = re.compile(rf"(^|\.)head\.adaption(\.{TARGET})?$")
_STAGES = ("proposal_generator.", "roi_heads.")


class InputConventions(NamedTuple):
    """What weights were trained on. None stands for what is not known."""

    input_format: str
    stride_in_1x1: bool | None = None
    pixel_mean: Sequence[float] | None = None
    pixel_std: Sequence[float] | None = None

    @classmethod
    def of(cls, spec: ModelSpec, model: nn.Module) -> "InputConventions":
        """``model`` has the same backbone, and so the same defaults."""
        defaults = default_pixel_statistics(model, spec.input_format)
        pixels = (spec.model.get(key) or default for key, default in zip(PIXEL_KEYS, defaults, strict=True))
        return cls(spec.input_format, _strides_in_1x1(spec.model.get("backbone")), *pixels)

    def _require_of(self, spec: ModelSpec, source: str) -> None:
        """Refuse a model that states anything else."""
        stated: dict[str, Any] = {
            "input_format": spec.input_format,
            "stride_in_1x1": _strides_in_1x1(spec.model.get("backbone")),
        }
        for key, needed in self._asdict().items():
            given = stated.get(key, spec.model.get(key))
            if needed is None or given is None or (_are_close(needed, given) if key in PIXEL_KEYS else needed == given):
                continue
            where = "model.backbone.bottom_up" if key == "stride_in_1x1" else "model"
            fix = "Set it to null, and it follows the weights" if key in PIXEL_KEYS else "Match it"
            if self.input_format == "BGR" and key not in PIXEL_KEYS:
                fix += "; see use_caffe_style in docs/configs.md"
            raise UserError(f"{source} was trained with {where}.{key}={needed}, and this config has {given}. {fix}.")
        if self.pixel_std is None and any(spec.model.get(key) is None for key in PIXEL_KEYS):
            raise UserError(f"{source} does not say how to normalise images. Set model.pixel_mean and model.pixel_std.")

    def apply_to(self, spec: ModelSpec, source: str, model: nn.Module | None = None) -> None:
        """A spec that leaves the pixel mean and deviation open takes the weights', and so does its built ``model``."""
        self._require_of(spec, source)
        for key in PIXEL_KEYS:
            values, buffer = getattr(self, key), getattr(model, key, None)
            if spec.model.get(key) is not None or (model is not None and buffer is None):
                continue
            spec.model[key] = list(values)
            if buffer is not None:
                if not _are_close(values, buffer.flatten().tolist()):
                    logger.info(f"model.{key} is {list(values)}, as for {source}.")
                buffer.copy_(buffer.new_tensor(values).view_as(buffer))


def outdated_layers(model: nn.Module, trained: ModelSpec, spec: ModelSpec) -> dict[str, tuple[str, ...]]:
    """Each setting in which ``spec`` differs such that some trained layers lose their meaning, with their prefixes."""
    outdated: dict[str, tuple[str, ...]] = {}
    for key, _, _ in _differences(trained.model, spec.model, spec.parts):
        stage = next((stage for stage in _STAGES if key.startswith(stage)), "")
        if _ADAPTION.search(key):
            outdated[key] = (f"{stage}head.cls_adaption.", f"{stage}head.box_adaption.")
        elif _BOX_UNITS.search(key) and "head.anchor_generator" not in key:  # that is the stage's own, once more
            layers = [prefix for prefix in layer_prefixes(model, "box_layers") if prefix.startswith(stage)]
            shapes = [] if "coder" in key.split(".") else [f"{stage}guide.shape."]
            outdated[key] = (*layers, *shapes)
    return outdated


def prepare_resume(model: nn.Module, trained: ModelSpec, spec: ModelSpec, source: str) -> None:
    """Give the model the run's pixel statistics, and refuse settings under which its weights mean something else."""
    InputConventions.of(trained, model).apply_to(spec, source, model)
    if outdated := outdated_layers(model, trained, spec):
        raise UserError(
            f"{source} was trained with another model.{next(iter(outdated))}. Resume with its config.yaml, or "
            "fine-tune it with train.init_checkpoint."
        )
    for key in PIXEL_KEYS:  # stated or not, they are the same now
        if key in spec.model:
            trained.model[key] = spec.model[key]


def spec_for_scoring(trained: ModelSpec, spec: ModelSpec, source: str) -> ModelSpec:
    """The model that the weights were trained as, with the post-processing of ``spec``. Differences are named."""
    changes = [
        f"model.{key}={theirs} (not {ours})"
        for key, theirs, ours in _differences(trained.model, spec.model, spec.parts)
        if not (key in PIXEL_KEYS and ours is None) and "head.anchor_generator" not in key
    ]
    if changes:
        logger.warning(f"{source} was trained with other settings, which apply: {', '.join(changes):.1000}")
    own_parts = {} if changes else spec.own_parts  # a config's own parts take arguments from no other file
    model = _merged(trained.model, spec.model)
    return dataclasses.replace(spec, model=model, pixel_rule=trained.pixel_rule, own_parts=own_parts)


def overridden_for_inference(trained: ModelSpec, overrides: Sequence[str]) -> ModelSpec:
    """With a user's overrides, unless they change how the weights read pixels or what their boxes mean."""
    spec, unchanged = trained.overridden(overrides), trained.overridden([])  # both name their parts alike
    for key, before, _ in _differences(unchanged.model, spec.model, spec.parts):
        if key in INPUT_KEYS or key.endswith("stride_in_1x1") or _BOX_UNITS.search(key) or _ADAPTION.search(key):
            raise UserError(f"The weights hold only for model.{key}={before}. Leave out its override, or fine-tune.")
    return spec


def _differences(theirs: Any, ours: Any, parts: Parts, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each key, but the free ones, with its two values. An argument that is left out counts as its default."""
    if _are_lists_of_nodes(theirs, ours):
        theirs, ours = dict(enumerate(theirs)), dict(enumerate(ours))
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for name in ours | theirs:
            if not _FREE.fullmatch(str(name)):
                first, second = (node[name] if name in node else _default(node, name, parts) for node in (theirs, ours))
                yield from _differences(first, second, parts, f"{key}.{name}".removeprefix("."))
    elif theirs != ours:
        first, second = (node.get(TARGET, node) if isinstance(node, dict) else node for node in (theirs, ours))
        yield key, first, second


def _merged(theirs: Any, ours: Any) -> Any:
    if _are_lists_of_nodes(theirs, ours):
        return list(map(_merged, theirs, ours))
    if not (isinstance(theirs, dict) and isinstance(ours, dict)):
        return theirs
    merged = {name: _merged(value, ours.get(name)) for name, value in theirs.items()}
    free = {name: value for name, value in ours.items() if _FREE.fullmatch(str(name))}
    if theirs.get(TARGET) != ours.get(TARGET):  # another class may not take our arguments
        return merged | {name: value for name, value in free.items() if name in theirs}
    return {name: value for name, value in merged.items() if not _FREE.fullmatch(str(name))} | free


def _default(node: dict, name: Any, parts: Parts) -> Any:
    part = parts.get(str(node.get(TARGET)))
    default = argument_defaults(part).get(name) if part else None
    return list(default) if isinstance(default, tuple) else default


def _are_lists_of_nodes(theirs: Any, ours: Any) -> bool:
    paired = isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours)
    return paired and all(isinstance(node, dict) for node in theirs + ours)


def _are_close(first: Sequence[float], second: Sequence[float]) -> bool:
    """Configs round these numbers differently."""
    return len(first) == len(second) and all(
        math.isclose(*pair, rel_tol=0.01) for pair in zip(first, second, strict=True)
    )


def _strides_in_1x1(node: Any) -> bool:
    """Whether a backbone is in caffe style."""
    return isinstance(node, dict) and (node.get("stride_in_1x1") is True or any(map(_strides_in_1x1, node.values())))
