"""YOLO and Darknet: a text file for each image, with a class number and fractions of the image on each line."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from ...utils.errors import UserError
from ..images import IMAGE_SUFFIXES
from ..problems import Kind, Problem
from ..splits import SCORING, role, split_in
from .folder import Folder, folded, stem, suffix
from .labels import Sample, Split, class_name
from .lists import listed_images
from .pairing import Groups, Pairs
from .reading import read_lines
from .yolo_rows import Row, hold_keypoints, read_rows, to_box
from .yolo_yaml import DataYaml

_CLASS_LIST = re.compile(r"((_?classes|labels|predefined_classes)\.txt|.*\.names|.*\.labels)$", re.IGNORECASE)
_NOT_LABELS = re.compile(rf"{_CLASS_LIST.pattern}|(readme|licen[cs]e|requirements)\.", re.IGNORECASE)
_IMAGES_FOLDER = re.compile(r"(.*/)(?:images|jpegimages)(?=$|/)", re.IGNORECASE)

ClassTable = tuple[str, dict[int, str]]  # The file that names the classes, and the names.


def yolo_pairs(folder: Folder, lists: list[str]) -> Pairs:
    return Pairs.guess(folder, [path for path in folder.files(".txt") if _may_be_labels(path) and path not in lists])


def read_described(folder: Folder, description: DataYaml) -> list[Split]:
    """The splits that a data.yaml states, and nothing else. They are empty if none of their images has labels."""
    groups = [_described(folder, description, key) for key in description.splits]
    pairs = _pair_by_rule(folder, {image for _, images in groups for image in images})
    pairs.orphans = [path for path in pairs.orphans if not any(path in split.files for split, _ in groups)]
    if not pairs.labels:
        for split, images in groups:
            if images:
                expected = f"{_label_folders(os.path.dirname(images[0]))[0]}/{stem(images[0])}.txt"
                split.note(Kind.BAD_LABELS, f"{description.path}: no image has a label file, such as {expected}.")
        return [split for split, _ in groups]
    return read_yolo(pairs, groups, description)


def read_yolo(pairs: Pairs, groups: Groups, description: DataYaml | None) -> list[Split]:
    """The classes come from the description, else from the nearest list of names, else they are numbers."""
    files = pairs.folder.files(".txt", ".names", ".labels")
    class_lists = [path for path in files if _CLASS_LIST.match(os.path.basename(path))]
    table_in: Callable[[str], ClassTable] = cache(partial(_nearest_table, description, class_lists))
    contents = pairs.parse(groups, lambda path: (path, table_in(os.path.dirname(path)), read_rows(path)))
    keypoints = description and description.keypoints
    if keypoints is None:
        keypoints = hold_keypoints(row for *_, rows in contents.values() for row in rows)

    def finish(content: tuple[str, ClassTable, list[Row]], image: str) -> Sample:
        path, (_, names), rows = content
        return Sample(path, image, stem(image), [to_box(row, names, bool(keypoints)) for row in rows], relative=True)

    splits = pairs.fill(groups, contents, finish)
    for split, images in groups:
        tables = dict(contents[path][1] for image in images for path in pairs.labels.get(image, ()) if path in contents)
        for source, names in tables.items():
            split.declare([(name, index) for index, name in sorted(names.items())], source)
    if any(not names for _, (_, names), _ in contents.values()):
        _declare_numbers(splits, pairs.folder.root)
    return splits


def _declare_numbers(splits: list[Split], root: str) -> None:
    names = {a["category_id"] for split in splits for record in split.records for a in record["annotations"]}
    for split in splits:
        split.declare([(name, int(name)) for name in sorted(filter(str.isdecimal, names), key=int)], root)
    splits[0].note(Kind.CLASSES, f"{root}: no data.yaml or classes.txt names the classes, so numbers serve as names")


def _described(folder: Folder, description: DataYaml, key: str) -> tuple[Split, list[str]]:
    paths = {entry: description.locate(entry) for entry in description.splits[key]}
    stored = split_in(description.splits[key][0])
    split, images = Split(stored if role(stored) == role(key) else key), []
    for entry, path in paths.items():
        if path is None:
            message = f"{description.path}: {entry!r} does not exist. Give the path from this file's folder."
            absent = role(key) in SCORING and not any(paths.values())  # Roboflow names all three, whichever it has.
            split.problems.append(
                Problem(Kind.EMPTY, message) if absent else Problem(Kind.BAD_LABELS, message, split.name)
            )
        elif os.path.isdir(path):
            listing = Folder(path)
            images += listing.images.paths
            split.problems += [Problem(Kind.BAD_IMAGE, message, split.name) for message in listing.unlisted]
        else:
            images += listed_images(folder, path, split)
    return split, images


def _pair_by_rule(folder: Folder, images: set[str]) -> Pairs:
    """Ultralytics' rule: the last "images" in a path becomes "labels". Failing that, the file lies beside its image."""
    pairs, directories = Pairs(folder), defaultdict(list)
    for image in images:
        directories[os.path.dirname(image)].append(image)
    for directory, members in sorted(directories.items()):
        candidates = (_files_in(path, {".txt"}) for path in _label_folders(directory))
        stems = _files_in(directory, IMAGE_SUFFIXES).keys()
        found = next((labels for labels in candidates if labels.keys() & stems), {})
        for image in members:
            if paths := found.get(folded(stem(image))):
                pairs.labels[image] = [path for path in paths if stem(path) == stem(image)][:1] or paths[:1]
        pairs.orphans += [p for name, paths in found.items() if name not in stems for p in paths if _may_be_labels(p)]
    return pairs


def _label_folders(directory: str) -> list[str]:
    spellings = [(name, path) for path in (directory, os.path.realpath(directory)) for name in ("labels", "Labels")]
    return [*dict.fromkeys([*(_IMAGES_FOLDER.sub(rf"\1{name}", path) for name, path in spellings), directory])]


def _files_in(directory: str, suffixes: set[str]) -> dict[str, list[str]]:
    """By their folded stems."""
    files = defaultdict(list)
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in sorted(os.listdir(directory)):
            if suffix(name) in suffixes and not name.startswith("."):
                files[folded(stem(name))].append(os.path.join(directory, name))
    return dict(files)


def _may_be_labels(path: str) -> bool:
    return not _NOT_LABELS.match(os.path.basename(path))


def _nearest_table(description: DataYaml | None, class_lists: list[str], directory: str) -> ClassTable:
    """labelImg leaves a class list in each folder, and their orders may differ."""
    if description and description.names:
        return description.path, description.names
    distances = {path: (-len(os.path.commonpath([path, directory])), path.count(os.sep)) for path in class_lists}
    least = min(distances.values(), default=None)
    nearest = [path for path in class_lists if distances[path] == least]
    tables = [[class_name(line, where) for where, line in read_lines(path)] for path in nearest]
    if not all(tables):
        raise UserError(f"{nearest[tables.index([])]}: is empty. List the class names in it, one a line.")
    if any(table != tables[0] for table in tables):
        raise UserError(f"{' and '.join(nearest)} list different classes. Keep the right one.")
    return (nearest[0], dict(enumerate(tables[0]))) if tables else ("", {})
