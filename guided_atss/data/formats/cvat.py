"""CVAT's own XML, for images or for a video's frames."""

import re
from collections import defaultdict
from functools import partial
from xml.etree.ElementTree import Element

from .labels import (
    Box,
    Document,
    Entry,
    Sample,
    class_name,
    ellipse_bounds,
    joined,
    number,
    polygon_box,
    rotated_bounds,
    stated_size,
)
from .reading import MAX_DOCUMENT_MIB, read_xml


def recognises(head: str) -> bool:
    return bool(re.search(r"<(\w+:)?annotations[\s>].*<(\w+:)?(meta|image|track)[\s>]", head, re.DOTALL))


def parse(path: str) -> Document:
    root = read_xml(path, MAX_DOCUMENT_MIB)
    entries = []
    for image in root.findall("image"):
        name = image.attrib["name"]
        shapes = [(shape.get("label"), shape) for shape in image if shape.tag != "tag"]
        entries.append(Entry(f"{path}, image {name}", [name], partial(_fill, image, shapes), image.get("subset", "")))

    frames = defaultdict(list)
    for track in root.findall("track"):
        for shape in track.findall("*[@frame]"):
            if shape.get("outside") != "1":
                frames[track.get("subset", ""), int(shape.attrib["frame"])].append((track.get("label"), shape))
    for (subset, frame), shapes in sorted(frames.items()):
        entries.append(Entry(f"{path}, frame {frame}", [f"frame_{frame:06}"], partial(_fill, root, shapes), subset))

    labels = root.findall("meta/*/labels/label")
    outlined = [label for label in labels if label.findtext("type") not in ("tag", "points", "polyline", "skeleton")]
    return Document(entries, [class_name(label.findtext("name"), path) for label in outlined])


def _fill(image: Element, shapes: list[tuple[str | None, Element]], sample: Sample) -> None:
    sample.size = stated_size(image.get("width"), image.get("height"), sample.where)
    sample.boxes = joined(
        (_box(shape, label, f"{sample.where}, shape {index}"), int(shape.get("group_id") or 0) or None)
        for index, (label, shape) in enumerate(shapes, 1)
    )


def _box(shape: Element, label: str | None, where: str) -> Box:
    def values(*keys: str) -> list[float]:
        return [number(shape.get(key), where, f"'{key}'") for key in keys]

    name, degrees = class_name(label, where), number(shape.get("rotation") or 0, where, "'rotation'")
    if shape.tag == "box":
        corners = values("xtl", "ytl", "xbr", "ybr")
        return Box(where, name, rotated_bounds(corners, degrees) if degrees else corners)
    if shape.tag == "ellipse":
        x, y, rx, ry = values("cx", "cy", "rx", "ry")
        return Box(where, name, ellipse_bounds(x, y, rx, ry, degrees))
    if shape.tag == "mask":
        x, y, width, height = values("left", "top", "width", "height")
        return Box(where, name, [x, y, x + width, y + height])
    if shape.tag == "polygon":
        xy = [number(value, where, "a coordinate") for value in re.split("[,;]", shape.attrib["points"])]
        return polygon_box(where, name, xy)
    return Box(where, shape.tag, ())
