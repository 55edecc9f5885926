"""Pascal VOC XML: one file for each image."""

from contextlib import suppress
from xml.etree.ElementTree import Element

from ...utils.errors import UserError
from .folder import Folder, as_path, stem
from .labels import Box, Sample, Split, bounds, class_name, number, stated_size
from .pairing import Groups, Pairs
from .reading import read_xml

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def voc_pairs(folder: Folder) -> Pairs:
    return Pairs.guess(folder, folder.files(".xml"), _named_image)


def read_voc(pairs: Pairs, groups: Groups) -> list[Split]:
    samples = pairs.parse(groups, _sample)
    counts_from_one = not any(0 in box.corners[:2] for sample in samples.values() for box in sample.boxes)

    def finish(sample: Sample, image: str) -> Sample:
        boxes = [_to_edges(box, counts_from_one) for box in sample.boxes]
        return Sample(sample.where, image, stem(image), boxes, sample.size)

    splits = pairs.fill(groups, samples, finish)
    for record in (record for split in splits for record in split.records):
        record["voc"] = True  # for the evaluator
    return splits


def _to_edges(box: Box, counts_from_one: bool) -> Box:
    """VOC names a box's first and last pixel, counted from 1. A set with a minimum of 0 shows that it names edges."""
    x0, y0, x1, y1 = box.corners
    if x1 < x0 or y1 < y0 or not all(value.is_integer() for value in box.corners):
        return box
    edges = (x0 - 1, y0 - 1, x1, y1) if counts_from_one else (x0, y0, max(x1, x0 + 1), max(y1, y0 + 1))
    return box._replace(corners=edges)


def _parse(path: str) -> Element:
    root = read_xml(path)
    if root.tag != "annotation":
        raise UserError(f"{path}: starts with <{root.tag}>, not <annotation>. Export the labels as Pascal VOC.")
    return root


def _named_image(path: str) -> str | None:
    with suppress(UserError):
        return as_path(_parse(path).findtext("filename", ""))
    return None


def _sample(path: str) -> Sample:
    """Of no image yet, and with the corners as written."""
    root = _parse(path)
    boxes = [_box(item, f"{path}, object {index}") for index, item in enumerate(root.iter("object"), 1)]
    size = stated_size(root.findtext("size/width"), root.findtext("size/height"), path)
    return Sample(path, "", "", boxes, size)


def _box(item: Element, where: str) -> Box:
    if item.find("bndbox") is None and (polygon := item.find("polygon")) is not None:
        xs, ys = ([number(e.text, where, e.tag) for e in polygon.iter() if e.tag[0] == axis] for axis in "xy")
        if len(xs) != len(ys) or len(xs) < 3:
            raise UserError(f"{where}: the <polygon> needs three points or more, each with x and y.")
        corners = bounds([value for point in zip(xs, ys, strict=True) for value in point])
    else:
        corners = [number(item.findtext(f"bndbox/{t}"), where, f"<{t}>") for t in ("xmin", "ymin", "xmax", "ymax")]
    if (difficult := item.findtext("difficult", "").lower()) not in _FLAGS:
        raise UserError(f"{where}: <difficult> is {difficult!r:.40}. Write 0 or 1.")
    return Box(where, class_name(item.findtext("name"), where), corners, _FLAGS[difficult])
