"""Tells which format a folder or file is in, and hands it to that reader."""

import os

from ...utils.errors import UserError
from ..problems import Kind, Problem, raise_errors
from ..splits import role
from .coco import read_coco
from .folder import TYPE_FOLDERS, Folder, stem, suffix
from .labels import Split
from .voc import read_voc, voc_pairs
from .yolo import read_described, read_yolo, yolo_pairs
from .yolo_yaml import DataYaml, read_data_yaml

_YAML = (".yaml", ".yml")


def read_path(path: str) -> tuple[list[Split], list[Problem]]:
    """The splits at an absolute path, and the problems that belong to none of them."""
    folder = Folder(_root(path))
    if os.path.isdir(path):
        splits = _read_folder(folder)
    elif suffix(path) == ".json":
        splits = read_coco(folder, [path])
    else:
        splits = read_described(folder, description) if (description := read_data_yaml(path)) else []
    problems = [problem for split in splits for problem in split.problems]
    if not any(split.records for split in splits):
        raise_errors(problems)
        if empty := [split.name for split in splits if role(split.name)]:
            raise UserError(f"{path}: no labelled images in {' or '.join(empty)}. Check its list and its label files.")
        raise UserError(
            f"{path}: no labelled images found among {len(folder.images):,} images. Give the folder that holds both "
            "the images and their labels, as COCO .json, Pascal VOC .xml or YOLO .txt files."
        )
    return splits, _left_out(folder, splits, problems) if os.path.isdir(path) else []


def _root(path: str) -> str:
    if os.path.isdir(path):
        return path
    if suffix(path) not in (".json", *_YAML):
        raise UserError(f"{path}: not a COCO .json or a YOLO .yaml file. Give the data set's folder, unpacked.")
    parent = os.path.dirname(path)
    return os.path.dirname(parent) if os.path.basename(parent).lower() in TYPE_FOLDERS else parent


def _read_folder(folder: Folder) -> list[Split]:
    """The first format that finds images: COCO, YOLO with a data.yaml, then the commoner of VOC and plain YOLO."""
    coco = read_coco(folder, folder.files(".json"))
    if any(split.records for split in coco):
        return coco
    description = _description(folder)
    described = read_described(folder, description) if description else []
    if any(split.records for split in described):
        return described
    voc, yolo = voc_pairs(folder), yolo_pairs(folder)
    voc.rivals, yolo.rivals = yolo.labels, voc.labels
    if voc.labels and len(voc.labels) >= len(yolo.labels):
        return read_voc(voc)
    return described or (read_yolo(yolo) if yolo.labels else coco)


def _description(folder: Folder) -> DataYaml | None:
    found = []
    for path in folder.files(*_YAML):
        try:
            found.append(read_data_yaml(path))
        except UserError:
            if stem(path).lower().startswith("data") or len(folder.files(*_YAML)) == 1:
                raise
    descriptions = [description for description in found if description]
    if len(descriptions) > 1:
        paths = " and ".join(description.path for description in descriptions)
        raise UserError(f"{paths} each describe a data set. Give the one to use instead of the folder.")
    return next(iter(descriptions), None)


def _left_out(folder: Folder, splits: list[Split], problems: list[Problem]) -> list[Problem]:
    """Images that no split has, although they lie among those that one has, or in a split's folder."""
    used = {record["file_name"] for split in splits for record in split.records}
    homes = set(map(os.path.dirname, used))
    used.update(problem.image for problem in problems)
    return [
        Problem(Kind.UNUSED, f"{image}: no labels or list of a split mention it")
        for image in folder.images
        if image not in used and (os.path.dirname(image) in homes or role(folder.split_of(os.path.dirname(image))))
    ]
