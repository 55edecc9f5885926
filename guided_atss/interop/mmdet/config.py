"""The config text in an MMDetection checkpoint, parsed and never run."""

import ast
import math
import re
import reprlib
from typing import Any

from ...utils.errors import UserError

_REQUIRED: Any = object()


class Unsupported(UserError):
    """The stored config cannot be read, or describes what no model here computes."""


class Section:
    """A dict of a config that remembers what was read, so that no setting passes unnoticed."""

    def __init__(self, values: Any, name: str = "") -> None:
        if not isinstance(values, dict):
            raise Unsupported(f"its config has {name} = {reprlib.repr(values)}, where a dict belongs")
        self.values, self.prefix, self.unread = values, f"{name}." if name else "", set(values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def spelling(self, *keys: str) -> str:
        """Which of the names that versions of MMDetection have for one setting is used here."""
        return next((key for key in keys if key in self), keys[0])

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if key in self:
            return self.values[key]
        if default is _REQUIRED:
            raise Unsupported(f"its config has no {self.prefix}{key}")
        return default

    def section(self, key: str, default: Any = _REQUIRED) -> "Section":
        return Section(self.get(key, default), self.prefix + key)

    def sections(self, key: str) -> list["Section"]:
        items = self.get(key)
        if not isinstance(items, list):
            raise self.refusal(key)
        return [Section(item, f"{self.prefix}{key}.{number}") for number, item in enumerate(items)]

    def choice(self, key: str, *allowed: Any) -> Any:
        """One of ``allowed``; the first is MMDetection's default."""
        if (value := self.get(key, allowed[0])) not in allowed:
            raise self.refusal(key)
        return value

    def require(self, **defaults: Any) -> None:
        for key, value in defaults.items():
            self.choice(key, value)

    def kind(self, *allowed: str) -> str:
        """The "type", without its scope or module."""
        if (name := str(self.get("type", allowed[0])).rpartition(".")[2]) not in allowed:
            raise self.refusal("type")
        return name

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        if not _is_number(value := self.get(key, default)):
            raise self.refusal(key)
        return value

    def numbers(self, key: str, default: Any = _REQUIRED, count: int | None = None) -> list:
        values = self.get(key, default)
        if not (isinstance(values, list) and values and all(map(_is_number, values)) and count in (None, len(values))):
            raise self.refusal(key)
        return values

    def finish(self, *harmless: str) -> None:
        """Refuse whatever is set, was not read, and is not known to leave detections as they are."""
        for key in sorted(self.unread - {*harmless, "init_cfg", "_scope_"}, key=str):
            if key in self:
                raise self.refusal(key)

    def refusal(self, key: str) -> Unsupported:
        value = reprlib.repr(self.values.get(key))
        return Unsupported(f"its config has {self.prefix}{key} = {value}, which guided_atss does not reproduce")


def parse_config(text: str) -> Section:
    """Plain values, lists and dicts; any other expression becomes ``...``, which no setting accepts."""
    if not text:
        raise Unsupported("it holds no config")
    values: dict[str, Any] = {}
    try:
        for statement in ast.parse(re.sub(r"\A[^\n=]*\.py\n", "", text)).body:  # old files start with their path
            match statement:
                case ast.Assign(targets=[ast.Name(name)]) if name != "_base_":
                    values[name] = _value(statement.value, values)
                case _:
                    raise Unsupported(f"its config is a program, or needs other files (line {statement.lineno})")
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        raise Unsupported("its config cannot be parsed") from None
    return Section(values)


def _value(node: ast.expr | None, earlier: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
            return -value
        case ast.Name(name):
            return earlier.get(name, ...)
        case ast.List(items) | ast.Tuple(items):
            return [_value(item, earlier) for item in items]
        case ast.Dict(keys, items):
            return {_value(key, earlier): _value(item, earlier) for key, item in zip(keys, items, strict=True)}
        case ast.Call(ast.Name("dict"), arguments, keywords):
            result = dict(*(_value(argument, earlier) for argument in arguments))
            for keyword in keywords:
                entry = _value(keyword.value, earlier)
                result.update(entry if keyword.arg is None else {keyword.arg: entry})
            return result
    return ...


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf
