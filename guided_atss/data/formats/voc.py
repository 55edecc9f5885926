"""Pascal VOC XML: one file for each image."""

from collections import defaultdict
from contextlib import suppress
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from ...utils.errors import UserError
from ..splits import role
from .folder import Folder, parts, read_bytes, stem
from .labels import Box, Sample, Split, bounds, class_name, number, stated_size
from .pairing import Pairs, listed_images

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def voc_pairs(folder: Folder) -> Pairs:
    return Pairs(folder, folder.files(".xml"), _named_image)


def read_voc(pairs: Pairs) -> list[Split]:
    samples: dict[str, Sample] = {}
    for image, paths in pairs.labels.items():
        for path in paths:
            with suppress(UserError):  # Noted below, in the splits that it concerns.
                samples[path] = _sample(path, image)
    _shift_to_edges(list(samples.values()))
    groups = _listed(pairs.folder) or pairs.by_folder()
    return pairs.read(groups, lambda path, image: samples.get(path) or _sample(path, image))


def _listed(folder: Folder) -> list[tuple[Split, list[str]]]:
    """The splits in ImageSets/Main, less VOC's lists for single classes, such as cat_train.txt beside train.txt."""
    lists = defaultdict(list)
    for path in folder.files(".txt"):
        names = [name.lower() for name in parts(folder.relative(path))[:-1]]
        if names[-2:] == ["imagesets", "main"] or names[-1:] == ["imagesets"]:
            lists[stem(path).lower()].append(path)
    groups = []
    for name, paths in lists.items():
        if "_" not in name or not (role(whole := name.rpartition("_")[2]) and whole in lists):
            split = Split(name)
            homes = {path: path[: path.lower().rindex("imagesets")] for path in paths}
            groups.append((split, [i for path in paths for i in listed_images(folder, path, split, homes[path])]))
    return groups


def _shift_to_edges(samples: list[Sample]) -> None:
    """VOC counts whole pixels from 1, so a box starts at xmin - 1; a set with a minimum of 0 shows it does not."""
    if any(0 in box.corners[:2] for sample in samples for box in sample.boxes):
        return
    for sample in samples:
        for index, box in enumerate(sample.boxes):
            x0, y0, x1, y1 = box.corners
            if x0 < x1 and y0 < y1 and all(value.is_integer() for value in box.corners):  # A point stays empty.
                sample.boxes[index] = box._replace(corners=(x0 - 1, y0 - 1, x1, y1))


def _parse(path: str) -> Element:
    try:
        root = ElementTree.fromstring(read_bytes(path).lstrip())
    except DefusedXmlException:
        raise UserError(f"{path}: declares XML entities, which are refused. Delete its DOCTYPE.") from None
    except (ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path}: not valid XML ({error}). Mend it, and save it as UTF-8.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
        element.text = (element.text or "").strip()
    if root.tag != "annotation":
        raise UserError(f"{path}: starts with <{root.tag}>, not <annotation>. Export the labels as Pascal VOC.")
    return root


def _named_image(path: str) -> str | None:
    with suppress(UserError):
        return _parse(path).findtext("filename")
    return None


def _sample(path: str, image: str) -> Sample:
    root = _parse(path)
    boxes = [_box(item, f"{path}, object {index}") for index, item in enumerate(root.iter("object"), 1)]
    size = stated_size(root.findtext("size/width"), root.findtext("size/height"), path)
    return Sample(path, image, stem(image), boxes, size)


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
