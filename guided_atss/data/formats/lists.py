"""Text files that list the images of a split: VOC's ImageSets, Darknet's train.txt and the like."""

import os
import re
from collections import defaultdict
from collections.abc import Collection

from ...utils.errors import UserError
from ..problems import Kind
from ..splits import role
from .folder import Folder, as_path, home_of, shallowest, stem
from .labels import Split
from .pairing import Groups
from .reading import head_of, read_lines

MAX_LIST_MIB = 512

_IMAGE_SETS = re.compile(r"/imagesets(/main)?/[^/]*$", re.IGNORECASE)
_OTHER_TASKS = re.compile(r"/imagesets/(segmentation|layout|action)/[^/]*$", re.IGNORECASE)
_CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")  # In VOC's lists for single classes, such as cat_train.txt.
_LABEL_FILE = re.compile(r"\s+\S+\.xml$", re.IGNORECASE)  # After the image, in PaddleDetection's lists.


def find_lists(folder: Folder) -> list[str]:
    """Every list of a split in the tree. Logs and label files may have such names too, so the content decides."""
    paths = [path for path in folder.files(".txt") if not _OTHER_TASKS.search(path)]
    return [path for path in paths if _IMAGE_SETS.search(path) or (role(stem(path)) and _lists_images(folder, path))]


def by_lists(folder: Folder, paths: list[str], labelled: Collection[str]) -> Groups:
    """The splits of the topmost of these lists, unless they list no image that is ``labelled``.

    Lists of one name join, as those of VOC2007 and VOC2012 do.
    """
    homes = {path: home_of(base_of(path), folder.root) for path in paths}
    directories = set(map(os.path.dirname, labelled))
    if len({role(folder.split_of(directory)) for directory in directories} - {None}) > 1:
        paths = [path for path in paths if folder.holds_most_images(homes[path])]  # Others do not overrule the folders.
    paths = shallowest(paths, homes.__getitem__)
    paths = [path for path in paths if _IMAGE_SETS.search(path)] or paths
    whole, of_classes = defaultdict(list), defaultdict(list)
    for path in paths:
        name, lines = stem(path).lower(), _first_lines(path)
        if "_" in name and all(map(_CLASS_FLAG.search, lines)) and role(part := name.rpartition("_")[2]):
            of_classes[part].append(path)
        else:
            whole[name].append(path)
    groups = []
    for name, files in (of_classes | whole).items():
        split = Split(name, files=list(of_classes.get(name, ())))
        groups.append((split, [image for path in files for image in listed_images(folder, path, split)]))
    return groups if any(image in labelled for _, images in groups for image in images) else []


def listed_images(folder: Folder, path: str, split: Split) -> list[str]:
    """The images that a text file lists, one a line, by path or by bare name."""
    split.files.append(path)
    images = []
    with split.noting(Kind.BAD_LABELS):
        lines = read_lines(path, MAX_LIST_MIB)
        flagged = bool(_IMAGE_SETS.search(path)) and all(_CLASS_FLAG.search(line) for _, line in lines)
        names = {where: (_CLASS_FLAG if flagged else _LABEL_FILE).sub("", line) for where, line in lines}
        locate = folder.images.locator(list(names.values()), base_of(path), split.name)
        for where, name in names.items():
            with split.noting(Kind.BAD_IMAGE, where, image=name):
                images.append(locate(name))
    return images


def base_of(path: str) -> str:
    """The folder from which a list's paths start."""
    return _IMAGE_SETS.sub("", path) if _IMAGE_SETS.search(path) else os.path.dirname(path)


def _lists_images(folder: Folder, path: str) -> bool:
    near, name = os.path.split(path)
    try:
        if folder.images.at(near, name):
            return False
        lines = [as_path(_LABEL_FILE.sub("", line)) for line in _first_lines(path)]
        return any(folder.images.anywhere(line, near) for line in lines)
    except UserError:  # Two images fit a name.
        return True


def _first_lines(path: str) -> list[str]:
    return [line for line in map(str.strip, head_of(path).splitlines()) if line][:20]
