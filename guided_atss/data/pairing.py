"""What VOC and YOLO share: a label file for each image, and splits given by lists or by folders."""

import os
from collections import defaultdict
from collections.abc import Callable

from guided_atss.data.files import Folder, read_lines, stem, suffix
from guided_atss.data.labels import Sample, Split
from guided_atss.data.problems import Kind, Problem
from guided_atss.errors import UserError

MAX_LIST_MIB = 512


class Pairs:
    """The label files of each image."""

    def __init__(self, folder: Folder, paths: list[str], named_in: Callable[[str], str | None] | None = None) -> None:
        """A label file belongs to the image of its own name; failing that, to the one ``named_in`` it."""
        self.folder = folder
        self.labels: dict[str, list[str]] = defaultdict(list)
        self.orphans: list[str] = []
        self._suffixes = set(map(suffix, paths))
        for path in paths:
            near = os.path.dirname(path)
            split = folder.split_of(near)
            try:
                image = folder.find_image(stem(path), near, split)
                if not image and named_in and (name := named_in(path)):
                    image = folder.find_image(name, near, split)
                (self.labels[image] if image else self.orphans).append(path)
            except UserError as error:
                raise UserError(f"{path}: {error}") from None

    def by_folder(self) -> list[tuple[Split, list[str]]]:
        """The labelled images and their neighbours, in the splits that their paths name."""
        homes = {os.path.dirname(image) for image in self.labels}
        groups = defaultdict(list)
        for image in self.folder.images:
            if (home := os.path.dirname(image)) in homes:
                groups[self.folder.split_of(home)].append(image)
        return [(Split(name), images) for name, images in groups.items()]

    def read(self, groups: list[tuple[Split, list[str]]], read: Callable[[str, str], Sample]) -> list[Split]:
        """Fills each split with what ``read(label file, image)`` gives for its images."""
        for split, images in groups:
            for image in dict.fromkeys(images):
                for path in self.labels.get(image, ()):
                    with split.noting(Kind.BAD_LABELS, image=image):
                        split.add(read(path, image))
                if image not in self.labels:
                    self._add_unlabelled(split, image)
        if groups:
            groups[0][0].problems += [Problem(Kind.UNUSED, f"{path}: has no image") for path in self.orphans]
        return [split for split, _ in groups]

    def _add_unlabelled(self, split: Split, image: str) -> None:
        others = [os.path.splitext(image)[0] + other for other in sorted({".txt", ".xml"} - self._suffixes)]
        if other := next(filter(os.path.isfile, others), None):
            split.note(Kind.BAD_LABELS, f"{other}: not in the format of the other labels. Save all alike.", image)
        else:
            split.note(Kind.UNLABELLED, image)
            split.add(Sample(image, image, stem(image)))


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
