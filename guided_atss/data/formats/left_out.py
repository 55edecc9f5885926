"""Naming the labelled images and the lists that a reading of a folder did not use."""

import os

from ..problems import Kind, Problem
from ..splits import is_split_name, role
from . import csv_table
from .coco import read_coco
from .documents import SUFFIXES, read_documents
from .folder import Folder, parts, stem, suffix
from .labels import Split, images_of
from .lists import find_lists
from .reading import head_of
from .voc import voc_pairs
from .yolo import yolo_pairs


def left_out(folder: Folder, splits: list[Split]) -> list[Problem]:
    """The lists that no split has, and such images if they have labels or lie among those of a split."""
    used = images_of(splits)
    homes = set(map(os.path.dirname, used))
    used.update(problem.image or "" for split in splits for problem in split.problems)
    read = {path for split in splits for path in split.files}
    messages = [
        f"{path}: a list of images that is no part of this set" for path in find_lists(folder) if path not in read
    ]

    tables = [path for path in folder.files(".csv", ".tsv") if role(stem(path)) and path not in read]
    messages += [
        f"{path}: a table that is no part of this set" for path in tables if csv_table.recognises(head_of(path))
    ]

    if unused := [image for image in folder.images.paths if image not in used]:
        labelled = set().union(*labelled_in_place(folder))
        if not any(suffix(path) == ".json" for path in read):
            labelled |= images_of(read_coco(folder, folder.files(".json")))
        for image in unused:
            directory = os.path.dirname(image)
            if image in labelled:
                messages.append(f"{image}: has labels, but is in no split")
            elif directory in homes or any(map(is_split_name, parts(folder.relative(directory)))):
                messages.append(f"{image}: no labels or list of a split mention it")
    return [Problem(Kind.UNUSED, message) for message in messages + folder.unlisted]


def labelled_in_place(folder: Folder) -> list[set[str]]:
    """The images that have a VOC file, those that have a YOLO file, and those of the remaining formats."""
    documents = read_documents(folder, folder.files(*SUFFIXES))
    return [set(voc_pairs(folder).in_place), set(yolo_pairs(folder, []).in_place), images_of(documents)]
