"""The data.yaml that describes a YOLO data set."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml  # type: ignore[import-untyped]

from ...utils.errors import UserError
from ..splits import role, split_in
from .folder import as_path, parts, stem
from .labels import class_name
from .reading import read_bytes

MAX_YAML_MIB = 1
MAX_CLASSES = 100_000

_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_NOTHING = (None, "", "~", "null", "None")
_DATA_KEYS = re.compile(rb"^\W{0,4}(train|names|nc)\W?\s*:", re.IGNORECASE | re.MULTILINE)


@dataclass
class DataYaml:
    path: str
    names: dict[int, str]  # Empty if it gives neither names nor their number.
    splits: dict[str, list[str]]  # Folders of images, or text files that list them.
    base: str  # Its "path".
    keypoints: bool | None  # Whether long rows hold keypoints and not polygons, if it says.

    def locate(self, entry: str) -> str | None:
        """Where an entry is now: where it says, where Ultralytics would look, or at the end of a stale path."""
        here, literal = os.path.dirname(self.path), entry.replace("\\", "/")
        names = parts(entry)
        endings = ["/".join(names[start:]) for start in range(len(names))]
        endings = [ending for ending in endings if role(split_in(ending)) == role(split_in(entry))]
        moved = [os.path.join(here, base, ending) for base in (self.base, "") for ending in endings]

        starts = [here, os.curdir]
        if parts(self.base):
            above = os.path.dirname(here)
            starts += [above, f"{here}/datasets", f"{above}/datasets", "datasets", "../datasets"]
        stated = [os.path.join(start, self.base, literal) for start in starts]
        if literal.startswith("..") and not self.base:  # Roboflow writes ../train/images for a folder beside the file.
            stated[:0] = moved[:1]
        return next((path for path in map(os.path.abspath, stated + moved) if os.path.exists(path)), None)


def read_data_yaml(path: str) -> DataYaml | None:
    """None for a YAML file that is about something else."""
    try:
        document = yaml.load(read_bytes(path, MAX_YAML_MIB), yaml.BaseLoader)  # All text, so a class "no" stays one.
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", "not UTF-8, or too deep")
        raise UserError(f"{place}: not valid YAML ({cause}). Correct it or export it again.") from None
    fields = {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    if "names" not in fields and not ("train" in fields and ("nc" in fields or isinstance(fields["train"], str))):
        return None
    count = fields.get("nc")
    if count is not None and not (isinstance(count, str) and count.isdecimal() and len(count) < 7):
        raise UserError(f"{path}: 'nc' must be the number of classes, at most {MAX_CLASSES:,}.")
    if fields.get("names") in _NOTHING:
        names = {index: str(index) for index in range(int(count or 0))}
    else:
        names = _names(fields["names"], path)
    if count and int(count) != len(names):
        raise UserError(f"{path}: 'nc' differs from the {len(names)} entries of 'names'. Correct one of them.")
    splits = {key: _paths(fields, key, path) for key in _SPLIT_KEYS if _paths(fields, key, path)}
    base = next(iter(_paths(fields, "path", path)), "").replace("\\", "/")
    task = "pose" if "kpt_shape" in fields else fields.get("task")
    return DataYaml(path, names, splits, base, task == "pose" if task in ("pose", "segment", "obb") else None)


def is_meant_as_data(path: str) -> bool:
    """Whether a YAML file that cannot be read was to describe a data set."""
    with suppress(UserError):
        if len({key.lower() for key in _DATA_KEYS.findall(read_bytes(path, MAX_YAML_MIB))}) > 1:
            return True
    return is_data_name(path)


def is_data_name(path: str) -> bool:
    return stem(path).lower() in ("data", "dataset")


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
    return [os.path.expanduser(as_path(value)) for value in values if value not in _NOTHING]
