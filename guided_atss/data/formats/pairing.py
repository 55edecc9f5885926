"""What VOC and YOLO share: a label file for each image, and splits given by lists or by folders."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from ...utils.errors import UserError
from ..problems import Kind, Problem
from ..splits import DEFAULT
from .folder import Folder, read_lines, stem
from .labels import Sample, Split

MAX_LIST_MIB = 512


class Pairs:
    """The label files of each image."""

    def __init__(self, folder: Folder, paths: list[str], named_in: Callable[[str], str | None] = stem) -> None:
        """A label file belongs to the image of its own name; failing that, to the one ``named_in`` it."""
        self.folder = folder
        self.labels: dict[str, list[str]] = defaultdict(list)
        self.orphans: list[str] = []
        self.rivals: dict[str, list[str]] = {}  # The label files of each image in the other format.
        for path in paths:
            near, name = os.path.split(path)
            find = partial(folder.find_image, near=near, split=folder.split_of(near))
            image = None
            with suppress(UserError):  # Of a.jpg and a.png, the name inside may tell which is meant.
                image = find(name)
            try:
                image = image or find(named_in(path) or name)
            except UserError as error:
                raise UserError(f"{path}: {error}") from None
            (self.labels[image] if image else self.orphans).append(path)

    def by_folder(self) -> list[tuple[Split, list[str]]]:
        """The labelled images and their neighbours, in the splits that their paths, or their labels' paths, name."""
        homes = set(map(os.path.dirname, self.labels))
        split_of = cache(self.folder.split_of)
        groups = defaultdict(list)
        for image in self.folder.images:
            if os.path.dirname(image) in homes:
                names = (split_of(os.path.dirname(path)) for path in (image, *self.labels.get(image, ())))
                groups[next((name for name in names if name != DEFAULT), DEFAULT)].append(image)
        return [(Split(name), images) for name, images in groups.items()]

    def read(self, groups: list[tuple[Split, list[str]]], read: Callable[[str, str], Sample]) -> list[Split]:
        """Fills each split with what ``read(label file, image)`` gives for its images."""
        for split, images in groups:
            for image in dict.fromkeys(images):
                if image in self.labels:
                    for path in self.labels[image]:
                        with split.noting(Kind.BAD_LABELS, image=image):
                            split.add(read(path, image))
                elif image in self.rivals:
                    message = f"{self.rivals[image][0]}: not in the format of the other labels. Save all alike."
                    split.note(Kind.BAD_LABELS, message, image)
                else:
                    split.note(Kind.UNLABELLED, image)
                    split.add(Sample(image, image, stem(image)))
            if len({record["source_id"] for record in split.records}) < len(split.records):
                for record in split.records:
                    record["source_id"] = self.folder.relative(record["file_name"])
        groups[0][0].problems += [Problem(Kind.UNUSED, f"{path}: has no image") for path in self.orphans]
        return [split for split, _ in groups]


def listed_images(folder: Folder, path: str, split: Split, near: str) -> list[str]:
    """The images that a text file lists, one a line, by path or by bare name."""
    images = []
    with split.noting(Kind.BAD_LABELS):
        for where, name in read_lines(path, MAX_LIST_MIB):
            with split.noting(Kind.BAD_IMAGE, where, image=name):
                if not (image := folder.find_image(name, near, split.name)):
                    raise UserError(f"{name!r} is not in the data folder. Add the image or delete the line.")
                images.append(image)
    return images
