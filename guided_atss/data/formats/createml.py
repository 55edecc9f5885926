"""Apple's CreateML JSON: a list of images, whose boxes are a centre and a size in pixels."""

import re
from functools import partial

from .labels import Box, Document, Entry, Sample, class_name, number
from .reading import read_json

_IMAGE_KEYS = ("image", "imagefilename", "imageFilename", "imageURL")


def recognises(head: str) -> bool:
    patterns = r"\A\s*\[", rf'"({"|".join(_IMAGE_KEYS)})"\s*:', r'"coordinates"\s*:\s*\{|"annotations?"\s*:\s*\[\s*\]'
    return all(re.search(pattern, head) for pattern in patterns)


def parse(path: str) -> Document:
    entries = []
    for index, row in enumerate(read_json(path), 1):
        name = row[next((key for key in _IMAGE_KEYS if key in row), "image")]
        entries.append(Entry(f"{path}, image {index}", [str(name)], partial(_fill, row)))
    return Document(entries)


def _fill(row: dict, sample: Sample) -> None:
    for index, item in enumerate(row["annotation" if "annotation" in row else "annotations"], 1):
        where = f"{sample.where}, object {index}"
        x, y, w, h = (number(item["coordinates"].get(key), where, f"'{key}'") for key in ("x", "y", "width", "height"))
        corners = [x - w / 2, y - h / 2, x + w / 2, y + h / 2]
        sample.boxes.append(Box(where, class_name(item.get("label"), where), corners))
