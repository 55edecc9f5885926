"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with shapes in percent of the image."""

import math
import os
import re
from collections import defaultdict
from functools import partial

from ...utils.errors import UserError
from ..images import IMAGE_SUFFIXES
from .folder import suffix
from .labels import Box, Document, Entry, Sample, bounds, class_name, ellipse_bounds, number, polygon_box
from .reading import read_json

_UPLOAD_PREFIX = re.compile(r"(^|/)[0-9a-f]{8}-(?=[^/]+$)")


def recognises(head: str) -> bool:
    marks = r'"original_width"\s*:|"(rectangle|polygon)labels"\s*:|"(total_annotations|lead_time)"\s*:'
    return bool(re.match(r"\s*\[", head) and re.search(marks, head))


def parse(path: str) -> Document:
    """A task that nobody has finished is left out: its image is not known to be background."""
    entries = []
    for index, task in enumerate(read_json(path), 1):
        where = f"{path}, task {task.get('id', index)}"
        if (regions := _regions(task)) is not None:
            entries.append(Entry(where, _names(task.get("data", task), where), partial(_fill, regions)))
    return Document(entries)


def _names(data: dict, where: str) -> list[str]:
    """An upload is stored under a random prefix, which the user's own copy lacks."""
    for key, value in sorted(data.items(), key=lambda item: item[0] != "image"):
        name = str(value).rpartition("?d=")[2].partition("?")[0]
        if isinstance(value, str) and (key == "image" or suffix(name) in IMAGE_SUFFIXES):
            return list(dict.fromkeys([name, os.path.basename(name), _UPLOAD_PREFIX.sub(r"\1", name)]))
    raise UserError(f"{where}: names no image file. Export a project of images.")


def _regions(task: dict) -> list[dict] | None:
    """Those of the annotation that is marked as ground truth, or else of the last."""
    if "data" not in task:  # JSON-MIN has a list for each control.
        lists = [value for value in task.values() if isinstance(value, list)]
        regions = [item for items in lists for item in items if isinstance(item, dict) and "original_width" in item]
        return regions if regions or task.get("annotation_id") else None
    annotations = [a for a in task.get("annotations") or task.get("completions") or () if not a.get("was_cancelled")]
    if not annotations:
        return None
    merged: dict[object, dict] = defaultdict(dict)  # A shape and its label may be two results of one id.
    for index, result in enumerate(max(reversed(annotations), key=lambda a: bool(a.get("ground_truth")))["result"]):
        size = {key: result[key] for key in ("original_width", "original_height") if key in result}
        merged[result.get("id", index)] |= size | result.get("value", {})
    return [region for region in merged.values() if {"x", "points", "rle"} & region.keys()]


def _fill(regions: list[dict], sample: Sample) -> None:
    sample.relative = True
    for index, region in enumerate(regions, 1):
        where = f"{sample.where}, region {index}"
        labels = [label for key, value in region.items() if key.endswith("labels") for label in value]
        sample.boxes += [_box(region, where, class_name(label, where)) for label in labels or [None]]


def _box(region: dict, where: str, name: str) -> Box:
    def fractions(*keys: str) -> list[float]:
        return [number(region.get(key), where, f"'{key}'") / 100 for key in keys]

    if "points" in region:
        xy = [number(value, where, "a coordinate") / 100 for x, y in region["points"] for value in (x, y)]
        return polygon_box(where, name, xy)
    if not {"height", "radiusX"} & region.keys():
        return Box(where, "brush" if "rle" in region else "keypoint", ())
    degrees, aspect = number(region.get("rotation") or 0, where, "'rotation'"), 1.0
    if degrees:  # Turning takes the same unit on both axes: the image's height.
        aspect = fractions("original_width")[0] / fractions("original_height")[0]
    if "radiusX" in region:
        x, y, rx, ry = fractions("x", "y", "radiusX", "radiusY")
        x0, y0, x1, y1 = ellipse_bounds(x * aspect, y, rx * aspect, ry, degrees)
    else:  # It turns about its first corner.
        x, y, width, height = fractions("x", "y", "width", "height")
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        offsets = [(u, v) for u in (0, width * aspect) for v in (0, height)]
        x0, y0, x1, y1 = bounds(
            [c for u, v in offsets for c in (x * aspect + u * cos - v * sin, y + u * sin + v * cos)]
        )
    return Box(where, name, [x0 / aspect, y0, x1 / aspect, y1])
