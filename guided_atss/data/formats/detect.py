"""Tells which format a folder or file is in, and hands it to that reader.

A file that states the layout decides, and of several the topmost. Labels are guessed at only where there is none.
"""

import os

from ...utils.errors import UserError
from ..problems import Kind, Problem, raise_errors
from ..splits import SCORING, TRAINING, role
from .coco import read_coco
from .documents import SUFFIXES, read_documents
from .folder import Folder, home_of, parts, shallowest, suffix
from .labels import Split, images_of
from .left_out import labelled_in_place, left_out
from .lists import base_of, by_lists, find_lists
from .voc import read_voc, voc_pairs
from .yolo import read_described, read_yolo, yolo_pairs
from .yolo_yaml import DataYaml, is_data_name, is_meant_as_data, read_data_yaml

_YAML = (".yaml", ".yml")


def read_path(path: str) -> tuple[list[Split], list[Problem]]:
    """The splits at an absolute path, and the problems that belong to none of them."""
    if os.path.isdir(path):
        folder = Folder(path)
        splits = _read_folder(folder)
    elif suffix(path) in SUFFIXES:
        folder = Folder(home_of(os.path.dirname(path), splits=False))
        coco = read_coco(folder, [path]) if suffix(path) == ".json" else []
        splits = coco if images_of(coco) else read_documents(folder, [path]) or coco
    elif suffix(path) in _YAML:
        if not (description := read_data_yaml(path)):
            raise UserError(f"{path}: describes no data set. It needs 'train' and 'names'.")
        folder = Folder(_home(description))
        splits = read_described(folder, description) if description.splits else _read_unstated(folder, description, [])
    else:
        raise UserError(
            f"{path}: not a .json, .yaml, .xml or .csv file of labels. Give the data set's folder, unpacked."
        )

    if not images_of(splits):
        raise_errors(problem for split in splits for problem in split.problems)
        if folder.unlisted:
            raise UserError(folder.unlisted[0])
        if empty := [split.name for split in splits if role(split.name)]:
            raise UserError(f"{path}: no labelled images in {' or '.join(empty)}. Check its list and its label files.")
        raise UserError(
            f"{path}: no labelled images found among {len(folder.images.paths):,} images. Give the folder that holds "
            "both the images and their labels, as COCO, Pascal VOC, YOLO, LabelMe, CVAT, Label Studio or CreateML "
            "files, or a CSV table with columns such as filename, class, xmin, ymin, xmax and ymax."
        )
    return splits, [] if suffix(path) in SUFFIXES and not os.path.isdir(path) else left_out(folder, splits)


def _label_count(splits: list[Split]) -> int:
    """Of the images that have boxes, or labels with a fault."""
    boxed = {record["file_name"] for split in splits for record in split.records if record["annotations"]}
    kinds = Kind.BAD_LABELS, Kind.BAD_BOX, Kind.WRONG_SIZE
    return len(boxed | {p.image for split in splits for p in split.problems if p.image and p.kind in kinds})


def _depth(directory: str) -> int:
    return len(parts(directory))


def _home(description: DataYaml) -> str:
    """The folder of a YAML file's data, which may be one of many below the file, or lie elsewhere."""
    here = os.path.dirname(description.path)
    places = ((entry, description.locate(entry)) for entries in description.splits.values() for entry in entries)
    entry, first = next((place for place in places if place[1]), ("", None))
    if first is None:
        return home_of(here, splits=False)
    below = os.path.commonpath([first, here]) == here
    if os.path.isdir(first):
        return home_of(first, here) if below or description.base else first
    # A list, whose lines may lead anywhere in the set.
    start = first.removesuffix(os.sep + os.sep.join(parts(entry)))
    return start if description.base and start not in ("", first) else here if below else os.path.dirname(first)


def _read_folder(folder: Folder) -> list[Split]:
    """The topmost data.yaml or COCO files; else, or if they only lie in such a set, a label file for each image."""
    descriptions = _descriptions(folder)
    described = {found.path: read_described(folder, found) for found in descriptions if found.splits}
    stated, home = _topmost(folder, described)
    if images_of(stated):
        if _is_nested(folder, images_of(stated), home):
            return _read_folder(folder.without(home))
        if stated not in described.values() and _is_derived(folder, stated, home):
            return _read_folder(folder.without(*(path for split in stated for path in split.files)))
        return stated

    # One with no splits may still name the classes. One whose splits were not found matters if it is this set's own.
    own = [found for found in descriptions if is_data_name(found.path) or not found.splits]
    own = [found for found in own if folder.holds_most_images(os.path.dirname(found.path))]
    description = min(own, key=lambda found: not is_data_name(found.path), default=None)
    failed = described.get(description.path, []) if description else []
    paired, documents = _read_unstated(folder, description, failed), read_documents(folder, folder.files(*SUFFIXES))
    # CVAT's file passes for a faulty one of VOC's if it has the name of an image.
    misread = not images_of(paired) and any(suffix(path) == ".xml" for split in documents for path in split.files)
    if _label_count(documents) + misread > _label_count(paired):  # A table that only repeats VOC files is common.
        return documents
    return paired or documents or stated or next(iter(described.values()), [])


def _topmost(folder: Folder, described: dict[str, list[Split]]) -> tuple[list[Split], str]:
    """The splits that a YAML file or COCO files state, and their set's folder. YAML wins a tie."""
    paths = shallowest(path for path, splits in described.items() if images_of(splits))
    home = os.path.dirname(paths[0]) if paths else ""
    if home != folder.root:
        coco = read_coco(folder, folder.files(".json"))
        coco_home = home_of(os.path.dirname(coco[0].files[0]), folder.root) if coco else folder.root
        if not paths or (images_of(coco) and _depth(coco_home) < _depth(home)):
            return coco, coco_home
    if any(described[path] != described[paths[0]] for path in paths[1:]):
        raise UserError(f"{' and '.join(paths)} each describe a data set. Give the one to use instead of the folder.")
    return described[paths[0]], home


def _descriptions(folder: Folder) -> list[DataYaml]:
    """The YAML files that describe a data set. A broken one stops the reading if it may be this set's."""
    found = []
    for path in folder.files(*_YAML):
        try:
            found.append(read_data_yaml(path))
        except UserError:
            if is_meant_as_data(path) and folder.holds_most_images(os.path.dirname(path)):
                raise
    return list(filter(None, found))


def _is_nested(folder: Folder, images: set[str], home: str) -> bool:
    """Whether a set lies inside another, whose labelled images are nearer the top."""
    if home == folder.root:
        return False
    rest = folder.without(home)
    labelled = set().union(*labelled_in_place(rest))
    lists = [path for split, _ in by_lists(rest, find_lists(rest), labelled) for path in split.files]
    homes = {home_of(directory, folder.root) for directory in {*map(os.path.dirname, labelled), *map(base_of, lists)}}
    return not labelled & images and any(_depth(other) < _depth(home) for other in homes)


def _is_derived(folder: Folder, coco: list[Split], home: str) -> bool:
    """Whether COCO files only repeat label files, as those do that trainers generate for their validation split."""
    in_place = folder.holds_most_images(home)
    if in_place and any(role(split.name) in TRAINING for split in coco):
        return False
    images = images_of(coco)
    return any(images < labelled or (images == labelled and not in_place) for labelled in labelled_in_place(folder))


def _read_unstated(folder: Folder, description: DataYaml | None, failed: list[Split]) -> list[Split]:
    """VOC or YOLO, whichever labels more images; split by lists, or else by folders.

    ``failed`` are the splits of a description that did not find them, which no guess may overrule.
    """
    lists = find_lists(folder)
    voc, yolo = voc_pairs(folder), yolo_pairs(folder, lists)
    voc.rivals, yolo.rivals = yolo.in_place, voc.in_place
    groups = by_lists(folder, lists, voc.labels.keys() | yolo.labels.keys())
    images = {image for _, members in groups for image in members} or set(folder.images.paths)
    pairs = max(voc, yolo, key=lambda pairs: len(images & pairs.in_place.keys()) + len(images & pairs.labels.keys()))
    if doubts := pairs.doubts if pairs.labels else voc.doubts + yolo.doubts:
        raise UserError(doubts[0])
    if not pairs.labels or (pairs is yolo and failed):
        return failed
    roles = {role(split.name) for split, _ in groups}
    if roles <= set(SCORING):  # The folders give what the lists do not.
        listed = images if groups else set()
        others = [(split, [i for i in members if i not in listed]) for split, members in pairs.by_folder()]
        groups += [(split, members) for split, members in others if members and role(split.name) not in roles]
    return read_voc(voc, groups) if pairs is voc else read_yolo(yolo, groups, description)
