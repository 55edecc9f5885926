"""LabelMe JSON, which X-AnyLabeling writes too: one file for each image."""

import math
import re
from functools import partial

from ...utils.errors import UserError
from .folder import stem
from .labels import Box, Document, Entry, Sample, bounds, class_name, joined, number, polygon_box, stated_size
from .reading import read_json

_NO_OBJECTS = ("__ignore__", "_background_")


def recognises(head: str) -> bool:
    return bool(re.search(r'"(imagePath|imageData)"\s*:|"shapes"\s*:\s*\[.*"points"\s*:', head, re.DOTALL))


def parse(path: str) -> Document:
    document = read_json(path)
    document.pop("imageData", None)  # A copy of the image.
    names = [stem(path), *filter(None, [str(document.get("imagePath") or "")])]
    return Document([Entry(path, names, partial(_fill, document))])


def _fill(document: dict, sample: Sample) -> None:
    sample.size = stated_size(document.get("imageWidth"), document.get("imageHeight"), sample.where)
    shapes = enumerate(document["shapes"], 1)
    sample.boxes = joined((_box(shape, f"{sample.where}, shape {i}"), shape.get("group_id")) for i, shape in shapes)


def _box(shape: dict, where: str) -> Box:
    name, kind = class_name(shape.get("label"), where), (shape.get("shape_type") or "polygon").strip().lower()
    xy = [number(value, where, "a coordinate") for x, y in shape["points"] for value in (x, y)]
    if name in _NO_OBJECTS:
        return Box(where, name, ())
    if kind in ("rectangle", "mask"):  # Drawn from any corner.
        return Box(where, name, bounds(xy))
    if kind == "circle":
        x, y, radius = *xy[:2], math.dist(xy[:2], xy[2:])
        return Box(where, name, [x - radius, y - radius, x + radius, y + radius])
    if kind in ("polygon", "rotation", "oriented_rectangle"):
        return polygon_box(where, name, xy)
    if kind in ("point", "points", "line", "linestrip"):
        return Box(where, kind, ())
    raise UserError(f"{where}: the shape_type {kind!r:.40} is unknown. Draw a rectangle or a polygon.")
