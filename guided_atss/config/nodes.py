"""A config's nodes as plain values, the form that checkpoints and YAML files store, and back.

``{"_target_": name, ...}`` is a call. ``{"_class_": name}`` is the class or function itself, given as an argument, and
with further keys a ``functools.partial`` of it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
from detectron2.layers import ShapeSpec
from omegaconf import DictConfig, OmegaConf

from ..utils.errors import UserError
from ..utils.text import printable
from .allowlist import Parts, find_part, name_of

TARGET, CLASS = "_target_", "_class_"


def to_plain(value: Any, name: Callable[[Any], Any]) -> Any:
    """``name`` gives what to store for each class or function, and for each target that is text already."""
    if isinstance(value, ShapeSpec):  # Detectron2's own configs hold these as objects
        value = {TARGET: ShapeSpec, **{key: getattr(value, key) for key in ("channels", "height", "width", "stride")}}
    elif isinstance(value, partial) and not value.args:
        value = {CLASS: value.func, **value.keywords}
    elif callable(value) and hasattr(value, "__qualname__"):
        value = {CLASS: value}
    if isinstance(value, Mapping):
        return {key: name(child) if key in (TARGET, CLASS) else to_plain(child, name) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(child, name) for child in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, IntEnum):  # such as Pillow's kinds of interpolation
        return value.value
    return str(value) if isinstance(value, PurePath) else value


def from_plain(node: Any, parts: Parts, text: Callable[[str], str] = str) -> Any:
    """With allowed parts in place of their names, and ``text`` applied to all other text. Nothing is called."""
    if isinstance(node, list):
        return [from_plain(child, parts, text) for child in node]
    if not isinstance(node, dict):
        return text(node) if isinstance(node, str) else node
    arguments = {key: child for key, child in node.items() if key not in (TARGET, CLASS)}
    if CLASS in node:  # a config does not look into this object, so its text stays as it is
        part = find_part(node[CLASS], parts)
        return partial(part, **from_plain(arguments, parts)) if arguments else part
    values = {key: from_plain(child, parts, text) for key, child in arguments.items()}
    if TARGET in node:
        part = find_part(node[TARGET], parts)
        values[TARGET] = name_of(part) if dataclasses.is_dataclass(part) else part  # OmegaConf would see a schema
    return values


def as_config(values: dict[str, Any]) -> DictConfig:
    return OmegaConf.create(values, flags={"allow_objects": True})


def build(node: Any, parts: Parts, key: str) -> Any:
    """Like Detectron2's ``instantiate`` for the result of ``from_plain``, with errors that name their ``key``."""
    if isinstance(node, list):
        return [build(child, parts, f"{key}.{number}") for number, child in enumerate(node)]
    if not isinstance(node, dict):
        return node
    arguments = {name: build(child, parts, f"{key}.{name}") for name, child in node.items() if name != TARGET}
    if TARGET not in node:
        return arguments
    part = find_part(node[TARGET], parts) if isinstance(node[TARGET], str) else node[TARGET]
    try:
        return part(**arguments)
    except UserError:
        raise
    except Exception as error:  # ill-typed arguments can raise nearly anything
        raise UserError(f"{key} cannot be built: {printable(str(error)):.500}") from error
