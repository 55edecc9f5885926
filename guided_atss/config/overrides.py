"""``key=value`` overrides. Unlike Detectron2's, they refuse a mistyped key and take any path as it is."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_type_hints

import yaml
from detectron2.utils.registry import locate
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..utils.errors import UserError, did_you_mean
from .backbones import use_backbone
from .settings import MAX_SIZE, SECTIONS, DataSettings, read_settings
from .upgrade import FORMER_ARGUMENTS, keep_loss_arguments, upgrade_model

_TEXT_SETTINGS = {
    f"{section}.{name}"
    for section, kind in SECTIONS.items()
    for name, wanted in get_type_hints(kind).items()
    if isinstance("", wanted)
}


def apply_overrides(cfg: DictConfig, overrides: Iterable[str]) -> None:
    """A key must exist, or be an argument of the class that its parent builds; "+key=value" adds any other.

    With ``data.size`` alone, the cap on the longer side keeps its proportion. "backbone=timm/NAME" is no key:
    see ``use_backbone``.
    """
    overrides = list(overrides)
    before = read_settings(DataSettings, cfg) if is_overridden(overrides, "data.size") else None
    for override in overrides:
        key, equals, text = override.removeprefix("+").partition("=")
        if not (key and equals):
            raise UserError(f"'{override}' is not an override. Write key=value, such as train.epochs=24.")
        if key == "backbone" and "train" in cfg:
            use_backbone(cfg, literal(text), with_weights=not is_overridden(overrides, "train.init_checkpoint"))
            continue
        known = dict(_keys(cfg, towards=key))
        if key not in known and not override.startswith("+") and not key.endswith(FORMER_ARGUMENTS):
            raise UserError(f"The config has no key '{key}'.{did_you_mean(key, dict(_keys(cfg)))}")
        parent, _, name = key.rpartition(".")
        if name in ("class_loss", "box_loss") and text.isidentifier():
            keep_loss_arguments(OmegaConf.select(cfg, parent), name)
        try:
            OmegaConf.update(cfg, key, _parse(key, text, known.get(key)), merge=False)
        except (OmegaConfBaseException, ValueError, yaml.YAMLError):
            raise UserError(f"Cannot read '{override}'. Write numbers, true, false, null, text or [a,b].") from None
    upgrade_model(cfg.get("model"))
    for override in overrides:
        head, aligned, _ = override.lower().partition(".aligned_adaption=true")
        if aligned and not OmegaConf.select(cfg, f"{head}.adaption"):
            raise UserError(f"'{override}' would have no effect. Also give {head}.adaption=true.")
    if before and not is_overridden(overrides, "data.max_size"):
        cfg.data.max_size = min(MAX_SIZE, round(before.max_size * read_settings(DataSettings, cfg).size / before.size))


def is_overridden(overrides: Iterable[str], key: str) -> bool:
    return any(override.removeprefix("+").startswith(f"{key}=") for override in overrides)


def target_of(node: Mapping) -> Any:
    """What a node builds. An override gives it by name."""
    target = node.get("_target_")
    try:
        return locate(target) if isinstance(target, str) else target
    except ImportError:
        raise UserError(f"The _target_ '{target}' cannot be imported. Give its module and name.") from None


def argument_defaults(target: Any) -> dict[str, Any]:
    """The named arguments of a class or function, with those that it passes on to its bases; None for no default."""
    defaults: dict[str, Any] = {}
    for base in getattr(target, "__mro__", [target]):
        parameters = inspect.signature(base).parameters.values()
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                defaults.setdefault(parameter.name, None if parameter.default is parameter.empty else parameter.default)
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            break
    return defaults


def literal(text: str) -> str:
    """``text`` such that a config does not take a "${" in it for a reference."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _parse(key: str, text: str, current: Any) -> Any:
    if text in ("null", "None"):
        return None
    if key == "data.source" and text.startswith('["') and text.endswith('"]'):
        return [literal(source) for source in json.loads(text)]
    if key in _TEXT_SETTINGS or isinstance(current, str):
        return literal(text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text)
    value = OmegaConf.from_dotlist([f"value={text}"]).value
    for kinds, example in (bool, "true or false"), ((int, float), "a number"), ((ListConfig, tuple), "a list, [a,b]"):
        if isinstance(current, kinds):
            if not isinstance(value, kinds):
                raise UserError(f"{key} cannot be '{text}'. Give {example}.")
            break
    return value


def _keys(node: Any, prefix: str = "", towards: str | None = None) -> Iterator[tuple[str, Any]]:
    """Every key that may be set, with its present value or its default; or only those on the way to one key."""
    if towards is not None and not towards.startswith(prefix):
        return
    if isinstance(node, DictConfig) and "_target_" in node:
        yield from ((prefix + name, default) for name, default in argument_defaults(target_of(node)).items())
    names: Iterable[Any] = node if isinstance(node, DictConfig) else range(len(node))
    for name in names:
        refers = OmegaConf.is_interpolation(node, name) or OmegaConf.is_missing(node, name)
        yield f"{prefix}{name!s}", None if refers else node[name]
        if not refers and OmegaConf.is_config(node[name]):
            yield from _keys(node[name], f"{prefix}{name!s}.", towards)
