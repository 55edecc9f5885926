"""YOLO and Darknet: a text file for each image, with a class number and fractions of the image on each line."""

import os
import re
from functools import cache

from guided_atss.data.files import Folder, parts, read_lines, stem, suffix
from guided_atss.data.labels import Box, Sample, Split, bounds, class_name, number
from guided_atss.data.pairing import Pairs, listed_images
from guided_atss.data.problems import Kind
from guided_atss.data.splits import role, split_in
from guided_atss.data.yolo_yaml import Description
from guided_atss.errors import UserError

MAX_CLASSES = 100_000

_CLASS_LIST = re.compile(r"(_?classes|labels|predefined_classes)\.txt|.*\.(names|labels)", re.IGNORECASE)
_NOTES = re.compile(r"readme|licen[cs]e|requirements", re.IGNORECASE)


def read_yolo(folder: Folder, description: Description | None = None) -> list[Split]:
    groups = _described(folder, description) if description else []
    texts = folder.files(".txt", ".names", ".labels")
    class_lists = [path for path in texts if _CLASS_LIST.fullmatch(os.path.basename(path))]
    texts = [p for p in texts if not _CLASS_LIST.fullmatch(os.path.basename(p)) and not _NOTES.match(stem(p))]
    pairs = Pairs(folder, texts)
    if not pairs.labels:
        return []
    lists = [path for path in pairs.orphans if split_in(stem(path)) == stem(path).lower() and _lists_images(path)]
    pairs.orphans = [path for path in pairs.orphans if path not in lists]
    if not groups:
        splits = {path: Split(stem(path).lower()) for path in lists}
        groups = [(split, listed_images(folder, path, split, os.path.dirname(path))) for path, split in splits.items()]

    declared: dict[str, int] = {}

    @cache
    def names_for(directory: str) -> dict[int, str]:
        names = description.names if description else _nearest_names(directory, class_lists)
        declared.update({name: index for index, name in names.items() if name not in declared})
        return names

    def read(path: str, image: str) -> Sample:
        names, keypoints = names_for(os.path.dirname(path)), bool(description and description.keypoints)
        boxes = [_box(line, where, names, keypoints) for where, line in read_lines(path) if not line.startswith("#")]
        if not names:
            declared.update({box.name: int(box.name) for box in boxes})
        return Sample(path, image, stem(image), boxes, relative=True)

    result = pairs.read(groups or pairs.by_folder(), read)
    for split in result:
        split.categories = sorted(declared.items(), key=lambda item: item[1])
    if not description and not class_lists:
        result[0].note(Kind.CLASSES, f"{folder.root}: no data.yaml or classes.txt, so the numbers serve as names")
    return result


def _described(folder: Folder, description: Description) -> list[tuple[Split, list[str]]]:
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


def _lists_images(path: str) -> bool:
    """Tells Darknet's train.txt from the labels of a lost train.jpg."""
    lines = read_lines(path, limit_mib=512)
    return bool(lines) and suffix(lines[0][1])[1:2].isalpha()


def _nearest_names(directory: str, class_lists: list[str]) -> dict[int, str]:
    """labelImg leaves a class list in each folder, and their orders may differ."""

    def distance(path: str) -> int:
        return len(parts(os.path.relpath(path, directory).replace("..", "up")))

    nearest = [path for path in class_lists if distance(path) == min(map(distance, class_lists))]
    tables = [[class_name(line, where) for where, line in read_lines(path)] for path in nearest]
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
