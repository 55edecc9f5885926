"""The data.yaml that describes a YOLO data set."""

import os
from dataclasses import dataclass
from typing import Any

import yaml  # type: ignore[import-untyped]

from ...utils.errors import UserError
from ..splits import role, split_in
from .folder import parts, read_bytes
from .labels import class_name

MAX_YAML_MIB = 1

_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_NOTHING = (None, "", "~", "null", "None")


@dataclass
class DataYaml:
    path: str
    names: dict[int, str]
    splits: dict[str, list[str]]  # Folders of images, or text files that list them.
    base: str
    keypoints: bool

    def locate(self, entry: str) -> str:
        """Where an entry is now. Its start is often stale: Roboflow writes ../train/images for a folder beside it."""
        here = os.path.dirname(self.path)
        names, wanted = parts(entry), role(split_in(entry))
        endings = ["/".join(names[start:]) for start in range(len(names))]
        endings = [ending for ending in endings if role(split_in(ending)) == wanted]
        literal = entry.replace("\\", "/")
        candidates = [(self.base, literal)] if self.base or not literal.startswith("..") else []
        candidates += [("", ending) for ending in endings] + [("", literal)]
        for base, ending in candidates:
            if os.path.exists(path := os.path.abspath(os.path.join(here, base, ending))):
                return path
        raise UserError(f"{self.path}: {entry!r} does not exist. Give the path from this file's folder.")


def read_data_yaml(path: str) -> DataYaml | None:
    """None for a YAML file that is about something else."""
    try:
        document = yaml.load(read_bytes(path, MAX_YAML_MIB), yaml.BaseLoader)  # All text, so a class "no" stays one.
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place, cause = (
            f"{path}, line {mark.line + 1}" if mark else path,
            getattr(error, "problem", "not UTF-8, or too deep"),
        )
        raise UserError(f"{place}: not valid YAML ({cause}). Mend it or export it again.") from None
    fields = {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    if "names" not in fields:
        return None
    names = _names(fields["names"], path)
    if fields.get("nc", str(len(names))) != str(len(names)):
        raise UserError(f"{path}: 'nc' differs from the {len(names)} entries of 'names'. Correct one of them.")
    splits = {key: _paths(fields, key, path) for key in _SPLIT_KEYS if _paths(fields, key, path)}
    base = next(iter(_paths(fields, "path", path)), "").replace("\\", "/")
    return DataYaml(path, names, splits, base, "kpt_shape" in fields)


def _names(names: Any, path: str) -> dict[int, str]:
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not names or not all(key.isdecimal() and len(key) < 10 for key in names):
        raise UserError(f"{path}: 'names' must list the classes, as in names: [cat, dog].")
    return {int(key): class_name(name, f"{path}, names[{key}]") for key, name in names.items()}


def _paths(fields: dict, key: str, path: str) -> list[str]:
    values: list = fields[key] if isinstance(fields.get(key), list) else [fields.get(key)]
    if not all(isinstance(value, str | None) for value in values):
        raise UserError(f"{path}: '{key}' must be a path or a list of paths.")
    return [value for value in values if value not in _NOTHING]
