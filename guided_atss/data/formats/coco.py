"""COCO JSON: one file for each split."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import hotcoco

from ...utils.errors import UserError
from ..problems import Kind, Problem
from ..splits import DEFAULT, is_split_name, role
from .folder import Folder, home_of, shallowest, stem
from .labels import Box, Sample, Split, bounds, class_name, number, rotated_bounds, stated_size, valid_mask
from .reading import head_of, read_json

_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_")  # Beside COCO's instances_.
_COCO_NAME = re.compile(r"annotations|^instances_", re.IGNORECASE)
_COCO_KEYS = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')


def read_coco(folder: Folder, paths: list[str]) -> list[Split]:
    """A split for each COCO file of the topmost set among ``paths``. The files of other sets are named."""
    tasks = [path for path in paths if stem(path).startswith(_OTHER_TASKS)]
    found = _read_files(folder, [path for path in paths if path not in tasks])
    if not any(split.records for split in found.values()):
        found |= _read_files(folder, [path for path in tasks if stem(path).startswith("panoptic_")] or tasks)
    usable = [path for path, split in found.items() if split.records]

    # Alone, a folder "train" may be a class beside "bus" and "car".
    split_folders = len({role(split.name) for split in found.values()} - {None}) > 1
    homes = {path: home_of(os.path.dirname(path), folder.root, split_folders) for path in found}
    top = {homes[path] for path in shallowest(usable or found, homes.__getitem__)}
    splits = {
        path: split
        for path, split in found.items()
        if homes[path] in top and (split.records or role(split.name) or not usable)
    }
    uses = Counter(split.name for split in splits.values())
    for path, split in splits.items():
        if uses[split.name] > 1 or (split.name == DEFAULT and len(splits) > 1):
            split.rename(os.path.splitext(folder.relative(path))[0])
    for path in sorted(found.keys() - splits.keys()):
        message = f"{path}: is no part of this set. Give it as the data to use it."
        next(iter(splits.values())).problems.append(Problem(Kind.UNUSED, message))
    return list(splits.values())


def _read_files(folder: Folder, paths: list[str]) -> dict[str, Split]:
    """Those that are COCO files, or broken ones."""
    splits = {}
    for path in paths:
        split = Split(folder.split_of(path), files=[path])
        try:
            document = read_json(path)
        except UserError as error:
            if _was_coco(path):
                split.note(Kind.BAD_LABELS, str(error))
                splits[path] = split
            continue
        tables = ("images", "annotations", "categories")
        if isinstance(document, dict) and sum(isinstance(document.get(key), list) for key in tables) > 1:
            with split.noting(Kind.BAD_LABELS):
                names = [name for image in _rows(document, "images", path) if isinstance(name := _name(image), str)]
                fill_split(split, document, path, folder.images.locator(names, os.path.dirname(path), split.name))
            splits[path] = split
    return splits


def _was_coco(path: str) -> bool:
    """Tells a damaged COCO file from a log of JSON lines, such as metrics.json."""
    return bool(_COCO_KEYS.search(head_of(path)) or _COCO_NAME.search(stem(path))) or is_split_name(stem(path))


def fill_split(split: Split, document: dict, path: str, locate: Callable[[str], str]) -> None:
    categories = _by_id(document, "categories", path)
    images = _by_id(document, "images", path)
    labels_are_secret = "annotations" not in document and role(split.name) == "test"  # as in COCO's test-dev
    annotations = [] if labels_are_secret else _rows(document, "annotations", path)
    if any("segments_info" in row for row in annotations):
        annotations, categories = _panoptic_things(annotations, categories, path)
    names = {key: class_name(row.get("name"), f"{path}, category {key}") for key, row in categories.items()}

    keys = sorted(names, key=lambda key: (len(key), key))  # Numbers sort as numbers.
    if keys and categories[keys[0]].get("supercategory") == "none" and names[keys[0]] in map(names.get, keys[1:]):
        del keys[0]  # Roboflow's parent of all classes, named like one of them.
    split.declare([(names[key], _id(categories[key]["id"])) for key in keys], path)
    if any("neg_category_ids" in image or "not_exhaustive_category_ids" in image for image in images.values()):
        split.note(Kind.LVIS, path)

    rows: dict[str, list[tuple[int, dict]]] = {key: [] for key in images}
    for index, row in enumerate(annotations):
        if (key := str(_id(row.get("image_id")))) in rows:
            rows[key].append((index, row))
        else:
            split.note(
                Kind.BAD_LABELS, f"{_place(path, index, row)}: no image has the id {key}. Add it or delete this."
            )

    for key, image in images.items():
        where, name = f"{path}, image {key}", _name(image)
        if not isinstance(name, str):
            raise UserError(f"{where}: has no 'file_name'. Add it.")
        with split.noting(Kind.BAD_IMAGE, where, image=name):
            sample = Sample(where, locate(name), _id(image["id"]))
            with split.noting(Kind.BAD_LABELS, image=sample.image):
                sample.size = stated_size(image.get("width"), image.get("height"), where)
                sample.boxes = [_box(row, _place(path, index, row), names) for index, row in rows.pop(key)]
            split.add(sample)


def _panoptic_things(rows: list[dict], categories: dict[str, dict], path: str) -> tuple[list[dict], dict[str, dict]]:
    """An annotation for each segment of a countable object, and those objects' categories."""
    stuff = {key for key, category in categories.items() if not category.get("isthing", True)}
    segments = [
        segment | {"image_id": row.get("image_id")} for row in rows for segment in _rows(row, "segments_info", path)
    ]
    things = [segment for segment in segments if str(_id(segment.get("category_id"))) not in stuff]
    return things, {key: category for key, category in categories.items() if key not in stuff}


def _name(image: dict) -> object:
    return image.get("file_name") or image.get("coco_url")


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
        if isinstance(attributes := row.get("attributes"), dict) and attributes.get("rotation"):  # CVAT's
            corners = rotated_bounds(corners, number(attributes["rotation"], where, "'rotation'"))
    elif not bbox and (polygons := valid_mask(mask)):
        corners = bounds([float(value) for polygon in polygons for value in polygon])
    elif not bbox and isinstance(mask, dict):
        corners = _rle_bounds(mask, where)
    else:
        raise UserError(f"{where}: 'bbox' is {bbox!r:.60}. It must be [x, y, width, height].")
    crowd = any(number(row[key], where, f"'{key}'") for key in ("iscrowd", "ignore") if row.get(key))
    area = number(row.get("area") or 0, where, "'area'")
    return Box(where, names[category], corners, crowd, area if 0 < area < math.inf else None, mask)


def _rle_bounds(mask: dict, where: str) -> list[float]:
    try:
        x, y, width, height = map(float, hotcoco.mask.toBbox(mask))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{where}: has no 'bbox', and its mask cannot be read ({error}). Export it again.") from None
    return [x, y, x + width, y + height]
