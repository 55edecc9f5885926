"""A config as a YAML file. It is data: it builds only allowed parts, and refers only to its own keys."""

import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf, SCMode

from ..utils.errors import UserError
from .allowlist import config_parts, public_names
from .nodes import TARGET, as_config, from_plain, to_plain
from .overrides import literal

MAX_BYTES, MAX_VALUES = 1_000_000, 100_000
# A "${" that is not escaped and does not enclose a plain key, such as "${oc.env:HOME}".
_RESOLVER = re.compile(r"(?<!\\)(?:\\\\)*\$\{(?![\w.\[\]-]*\})")


def read_yaml(path: Path) -> DictConfig:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path}: is larger than the limit of {MAX_BYTES:,} bytes for a config.")
    try:
        _require_modest(yaml.compose(path.read_bytes(), yaml.SafeLoader))
        values = OmegaConf.to_container(OmegaConf.load(path))  # unlike PyYAML, it reads 1e-3 as a number
        if not isinstance(values, dict):
            raise UserError("A config holds keys, not a list.")
        _refuse_pickles(values)
        return as_config(from_plain(values, config_parts(), _without_resolvers))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def save_config(cfg: DictConfig, path: str | Path) -> None:
    """Write what ``load_config`` reads back. An object that is no node cannot be, and is refused then by its name."""
    values, resolved = (
        OmegaConf.to_container(cfg, resolve=resolve, structured_config_mode=SCMode.INSTANTIATE)
        for resolve in (False, True)
    )
    plain = _storable(to_plain(values, _short_name), to_plain(resolved, _short_name))
    OmegaConf.save(OmegaConf.create(plain), path)


def _require_modest(root: yaml.Node | None) -> None:
    """Aliases let a short file stand for a huge or endless tree."""
    pending = [root]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            pending += [child for _, child in node.value]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
        if len(pending) > MAX_VALUES:
            break
    raise UserError(f"The config has more than the limit of {MAX_VALUES:,} values.")


def _refuse_pickles(node: Any) -> None:
    if isinstance(node, dict):
        if node.get("proposal_files"):
            raise UserError("Detectron2 runs the code in proposal_files, so only a Python config may name them.")
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _refuse_pickles(child)


def _without_resolvers(text: str) -> str:
    if _RESOLVER.search(text):
        raise UserError(f"{text!r:.100} is more than a reference to another key. Write its value, or a Python config.")
    return text


def _short_name(part: Any) -> str:
    return public_names(part)[0] if hasattr(part, "__qualname__") else str(part)


def _storable(value: Any, resolved: Any) -> Any:
    """References to keys stay, so that overrides still reach all their uses; a resolver gives way to its result."""
    if isinstance(value, str) and _RESOLVER.search(value):
        return literal(resolved) if isinstance(resolved, str) else resolved
    if isinstance(value, dict):
        return {key: _storable(child, resolved[key]) for key, child in value.items()}
    if isinstance(value, list):
        return [_storable(*pair) for pair in zip(value, resolved, strict=True)]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return {TARGET: f"a {type(value).__name__} object, which only the Python config can give"}
