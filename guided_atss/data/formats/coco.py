"""COCO JSON: one file for each split."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from ...utils.errors import UserError
from ..problems import Kind
from ..splits import DEFAULT
from .folder import Folder, read_bytes, stem
from .labels import Box, Sample, Split, bounds, class_name, number, stated_size, valid_mask

MAX_JSON_MIB = 2048

_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_")  # Beside COCO's instances_.


def read_coco(folder: Folder, paths: list[str]) -> list[Split]:
    """A split for each COCO file among ``paths``, and for each JSON file too broken to tell."""
    paths = [path for path in paths if not stem(path).startswith(_OTHER_TASKS)] or paths
    splits = {}
    for path in paths:
        split = Split(folder.split_of(path))
        with split.noting(Kind.BAD_LABELS):
            document = read_json(path)
            if not isinstance(document, dict) or not {"images", "annotations"} & document.keys():
                continue
            locate = partial(folder.find_image, near=os.path.dirname(path), split=split.name)
            fill_split(split, document, path, locate)
        splits[path] = split

    uses = Counter(split.name for split in splits.values())
    for path, split in splits.items():
        if uses[split.name] > 1 or (split.name == DEFAULT and len(splits) > 1):
            split.name = os.path.splitext(folder.relative(path))[0]
            split.problems = [problem._replace(split=split.name) for problem in split.problems]
    return list(splits.values())


def read_json(path: str) -> Any:
    try:
        return json.loads(read_bytes(path, MAX_JSON_MIB))
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise UserError(f"{place}: not valid JSON ({error.msg}). Mend it or export it again.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text. Save the file as UTF-8.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}: nested too deeply, or holds an endless number. Export it again.") from None


def fill_split(split: Split, document: dict, path: str, locate: Callable[[str], str | None]) -> None:
    categories = _by_id(document, "categories", path)
    images = _by_id(document, "images", path)
    names = {key: class_name(row.get("name"), f"{path}, category {key}") for key, row in categories.items()}
    # Numbers sort as numbers. A repeated name keeps its last id, as Roboflow's dummy parent comes first.
    split.categories = [(names[key], _id(categories[key]["id"])) for key in sorted(names, key=lambda k: (len(k), k))]

    rows: dict[str, list[tuple[int, dict]]] = {key: [] for key in images}
    for index, row in enumerate(_rows(document, "annotations", path)):
        if (key := str(_id(row.get("image_id")))) in rows:
            rows[key].append((index, row))
        else:
            split.note(
                Kind.BAD_LABELS, f"{_place(path, index, row)}: no image has the id {key}. Add it or delete this."
            )

    for key, image in images.items():
        where, name = f"{path}, image {key}", image.get("file_name") or image.get("coco_url")
        if not isinstance(name, str):
            raise UserError(f"{where}: has no 'file_name'. Add it.")
        with split.noting(Kind.BAD_IMAGE, where, image=name):
            if not (found := locate(name)):
                raise UserError(f"{name!r} is not in the data folder. Add the image or delete its entry.")
            sample = Sample(where, found, _id(image["id"]))
            with split.noting(Kind.BAD_LABELS, image=found):
                sample.size = stated_size(image.get("width"), image.get("height"), where)
                sample.boxes = [_box(row, _place(path, index, row), names) for index, row in rows.pop(key)]
            split.add(sample)


def _rows(document: dict, key: str, path: str) -> list[dict]:
    rows = document.get(key)
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise UserError(f"{path}: '{key}' must be a list of objects. Export the labels as COCO JSON.")
    return rows


def _by_id(document: dict, key: str, path: str) -> dict[str, dict]:
    """Keyed by text, since hand-made files mix 7 and "7"."""
    table: dict[str, dict] = {}
    for index, row in enumerate(_rows(document, key, path)):
        if not isinstance(row_id := _id(row.get("id")), int | str):
            raise UserError(f"{path}, {key}[{index}]: has no 'id'. Give it a whole number or a string.")
        if table.setdefault(str(row_id), row) != row:
            raise UserError(f"{path}, {key}[{index}]: the id {row_id} is used twice. Give each its own.")
    return table


def _id(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _place(path: str, index: int, row: dict) -> str:
    return f"{path}, annotation {row['id']}" if "id" in row else f"{path}, annotations[{index}]"


def _box(row: dict, where: str, names: dict[str, str]) -> Box:
    if (category := str(_id(row.get("category_id")))) not in names:
        raise UserError(f"{where}: no category has the id {category}. Add it to 'categories'.")
    bbox, mask = row.get("bbox"), row.get("segmentation")
    if isinstance(bbox, list) and len(bbox) == 4:
        x, y, width, height = (number(value, where, "a value of 'bbox'") for value in bbox)
        corners = [x, y, x + width, y + height]
    elif not bbox and (polygons := valid_mask(mask)):
        corners = bounds([float(value) for polygon in polygons for value in polygon])
    else:
        raise UserError(f"{where}: 'bbox' is {bbox!r:.60}. It must be [x, y, width, height].")
    crowd = any(number(row[key], where, f"'{key}'") for key in ("iscrowd", "ignore") if row.get(key))
    area = number(row.get("area") or 0, where, "'area'")
    return Box(where, names[category], corners, crowd, area if 0 < area < math.inf else None, mask)
