"""YOLO and Darknet: a text file for each image, with a class number and fractions of the image on each line."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from ...utils.errors import UserError
from ..problems import Kind
from ..splits import role, split_in
from .folder import Folder, read_lines, stem
from .labels import Box, Sample, Split, bounds, class_name, number
from .pairing import Pairs, listed_images
from .yolo_yaml import DataYaml

MAX_CLASSES = 100_000

_CLASS_LIST = re.compile(r"((_?classes|labels|predefined_classes)\.txt|.*\.names|.*\.labels)$", re.IGNORECASE)
_NOT_LABELS = re.compile(rf"{_CLASS_LIST.pattern}|(readme|licen[cs]e|requirements)\.", re.IGNORECASE)


def yolo_pairs(folder: Folder) -> Pairs:
    pairs = Pairs(folder, [path for path in folder.files(".txt") if not _NOT_LABELS.match(os.path.basename(path))])
    pairs.orphans = [path for path in pairs.orphans if not _is_list(path)]
    return pairs


def read_described(folder: Folder, description: DataYaml) -> list[Split]:
    groups = _described(folder, description)
    pairs = yolo_pairs(folder)
    if not pairs.labels:
        return [split for split, _ in groups]
    groups = groups or _listed(folder) or pairs.by_folder()
    return _read(pairs, groups, lambda _: description.names, description.keypoints)


def read_yolo(pairs: Pairs) -> list[Split]:
    """With no data.yaml: classes come from a list of names, and splits from Darknet's lists or from folders."""
    folder = pairs.folder
    lists = [path for path in folder.files(".txt", ".names", ".labels") if _CLASS_LIST.match(os.path.basename(path))]
    splits = _read(pairs, _listed(folder) or pairs.by_folder(), cache(partial(_nearest_names, lists)))
    if not lists:
        splits[0].note(Kind.CLASSES, f"{folder.root}: no data.yaml or classes.txt, so the numbers serve as names")
    return splits


def _read(
    pairs: Pairs,
    groups: list[tuple[Split, list[str]]],
    names_in: Callable[[str], dict[int, str]],
    keypoints: bool = False,
) -> list[Split]:
    tables: dict[str, dict[int, str]] = {}  # The class names that hold in each folder of labels.
    numbers: dict[int, str] = {}

    def read(path: str, image: str) -> Sample:
        names = tables[os.path.dirname(path)] = names_in(os.path.dirname(path))
        boxes = [_box(line, where, names, keypoints) for where, line in read_lines(path) if not line.startswith("#")]
        numbers.update({int(box.name): box.name for box in boxes if not names})
        return Sample(path, image, stem(image), boxes, relative=True)

    splits = pairs.read(groups, read)
    for split in splits:
        homes = {os.path.dirname(path): None for r in split.records for path in pairs.labels.get(r["file_name"], ())}
        split.categories = [(name, i) for home in homes for i, name in sorted((tables[home] or numbers).items())]
    return splits


def _is_list(path: str) -> bool:
    """Tells a list of images, such as test1.txt, from the labels of test1.jpg."""
    with suppress(OSError), open(path, "rb") as file:
        return bool(re.search(rb"\.[a-z]{3,4}\s*$", file.read(4096), re.IGNORECASE | re.MULTILINE))
    return False


def _listed(folder: Folder) -> list[tuple[Split, list[str]]]:
    """The splits in Darknet's train.txt and the like."""
    splits = {path: Split(stem(path).lower()) for path in folder.files(".txt") if role(stem(path)) and _is_list(path)}
    return [(split, listed_images(folder, path, split, os.path.dirname(path))) for path, split in splits.items()]


def _described(folder: Folder, description: DataYaml) -> list[tuple[Split, list[str]]]:
    """The images of each split in a data.yaml. Those outside ``folder`` are added to it, with their labels."""
    groups = []
    for key, entries in description.splits.items():
        stored = split_in(entries[0])
        split, images = Split(stored if role(stored) == role(key) else key), []
        for entry in entries:
            with split.noting(Kind.BAD_LABELS):
                path = description.locate(entry)
                if os.path.isdir(path):
                    _include(folder, path)
                    images += [image for image in folder.images if image.startswith(os.path.join(path, ""))]
                else:
                    listed = listed_images(folder, path, split, os.path.dirname(path))
                    for home in dict.fromkeys(map(os.path.dirname, listed)):
                        _include(folder, home)
                    images += listed
        groups.append((split, images))
    return groups


def _include(folder: Folder, images: str) -> None:
    folder.add(images)
    folder.add(re.sub(r"(.*[/\\])images(?=$|[/\\])", r"\1labels", images))


def _nearest_names(class_lists: list[str], directory: str) -> dict[int, str]:
    """labelImg leaves a class list in each folder, and their orders may differ."""
    distances = {path: (-len(os.path.commonpath([path, directory])), path.count(os.sep)) for path in class_lists}
    least = min(distances.values(), default=None)
    nearest = [path for path in class_lists if distances[path] == least]
    tables = [[class_name(line, where) for where, line in read_lines(path)] for path in nearest]
    if not all(tables):
        raise UserError(f"{nearest[tables.index([])]}: is empty. List the class names in it, one a line.")
    if any(table != tables[0] for table in tables):
        raise UserError(f"{' and '.join(nearest)} list different classes. Keep the right one.")
    return dict(enumerate(tables[0])) if tables else {}


def _box(line: str, where: str, names: dict[int, str], keypoints: bool) -> Box:
    fields = line.split()[: 5 if keypoints else None]
    if len(fields) < 5 or len(fields) % 2 == 0:
        raise UserError(
            f"{where}: {line!r:.60} is not 'class x y width height', nor a class and a polygon's points. "
            "Separate the values by spaces, and delete any other column."
        )
    index = number(fields[0], where, "the class")
    values = [number(value, where, "a coordinate") for value in fields[1:]]
    if not index.is_integer() or int(index) not in (names or range(MAX_CLASSES)):
        last = max(names, default=MAX_CLASSES - 1)
        raise UserError(f"{where}: there is no class {fields[0]:.20}. Use 0 to {last}, or add it to the class names.")
    if not all(-0.5 <= value <= 1.5 for value in values):
        raise UserError(f"{where}: {line!r:.60} has values outside 0 to 1. Divide pixels by the image's size.")
    x, y, width, height = values[:4]
    corners = bounds(values) if len(values) > 4 else [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return Box(where, names.get(int(index), str(int(index))), corners)
