"""What the formats with a label file for each image share."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from ...utils.errors import UserError
from ..problems import Kind, Problem
from ..splits import DEFAULT, SCORING, role
from .folder import Folder, Images, parts, stem
from .labels import Sample, Split

Groups = list[tuple[Split, list[str]]]  # Splits that are still to be filled, and their images.


@dataclass
class Pairs:
    """The label files of each image."""

    folder: Folder
    labels: dict[str, list[str]] = field(default_factory=dict)
    orphans: list[str] = field(default_factory=list)
    in_place: dict[str, list[str]] = field(default_factory=dict)  # Those beside it, or in its folder of labels.
    rivals: dict[str, list[str]] = field(default_factory=dict)  # The label files of each image in another format.
    doubts: list[str] = field(default_factory=list)  # About label files that fit two images.
    _faults: dict[str, str] = field(default_factory=dict)

    @classmethod
    def guess(cls, folder: Folder, paths: list[str], named_in: Callable[[str], str | None] = stem) -> "Pairs":
        """A label file belongs to the image of its own name; failing that, to the one ``named_in`` it.

        Label files count from elsewhere in the tree only where that is how most of them lie.
        """
        pairs = cls(folder)
        pairs._match(paths, named_in, folder.images.at)
        pairs.in_place = dict(pairs.labels)
        if len(pairs.orphans) <= len(pairs.labels):
            return pairs
        taken = set(map(os.path.dirname, pairs.labels))
        free = Images(folder.root, [path for path in folder.images.paths if os.path.dirname(path) not in taken])
        apart = cls(folder, dict(pairs.labels), in_place=pairs.in_place, doubts=list(pairs.doubts))
        apart._match(pairs.orphans, named_in, lambda near, name: free.anywhere(name, near, folder.split_of(near)))
        return apart if len(apart.labels) + len(apart.doubts) > 2 * len(pairs.labels) else pairs

    def by_folder(self) -> Groups:
        """The labelled images and their neighbours, in the splits that their paths, or their labels' paths, name."""
        homes = set(map(os.path.dirname, self.labels))
        split_of = cache(self.folder.split_of)
        groups: dict[str, list[str]] = defaultdict(list)
        for image in self.folder.images.paths:
            if os.path.dirname(image) in homes:
                names = (split_of(os.path.dirname(path)) for path in (image, *self.labels.get(image, ())))
                groups[next((name for name in names if name != DEFAULT), DEFAULT)].append(image)
        if DEFAULT in groups and not any(role(name) in SCORING for name in groups):  # "train" is a class, like "bus".
            groups = {DEFAULT: sorted((image for images in groups.values() for image in images), key=parts)}
        return [(self._unless_unfinished(Split(name), images), images) for name, images in groups.items()]

    def parse[Content](self, groups: Groups, parse: Callable[[str], Content]) -> dict[str, Content]:
        """The content of each label file of these images. ``fill`` reports those that cannot be parsed."""
        contents = {}
        for path in dict.fromkeys(p for _, images in groups for image in images for p in self.labels.get(image, ())):
            try:
                contents[path] = parse(path)
            except UserError as error:
                self._faults[path] = str(error)
        return contents

    def fill[Content](
        self, groups: Groups, contents: dict[str, Content], finish: Callable[[Content, str], Sample]
    ) -> list[Split]:
        """Fills each split with what ``finish(content, image)`` gives for its images."""
        for split, images in groups:
            for image in dict.fromkeys(images):
                for path in self.labels.get(image, ()):
                    with split.noting(Kind.BAD_LABELS, image=image):
                        if path in self._faults:
                            raise UserError(self._faults[path])
                        split.add(finish(contents[path], image))
                if image not in self.labels:
                    self._add_unlabelled(split, image)
            split.name_by_path_if_needed(self.folder.relative)
        groups[0][0].problems += [Problem(Kind.UNUSED, f"{path}: has no image") for path in self.orphans]
        if twice := [paths[0] for image, paths in self.rivals.items() if image in self.labels]:
            message = f"{twice[0]}: not read, as its image has labels in another format ({len(twice):,} such files)"
            groups[0][0].problems.append(Problem(Kind.UNUSED, message))
        return [split for split, _ in groups]

    def _add_unlabelled(self, split: Split, image: str) -> None:
        if image in self.rivals:
            message = f"{self.rivals[image][0]}: not in the format of the other labels. Save all alike."
            split.note(Kind.BAD_LABELS, message, image)
        else:
            split.note(Kind.UNLABELLED, image)
            split.add(Sample(image, image, stem(image)))

    def _unless_unfinished(self, split: Split, images: list[str]) -> Split:
        """Nothing says whether such images show no object, or have not been labelled yet."""
        unlabelled = [image for image in images if image not in self.labels and image not in self.rivals]
        if len(unlabelled) > max(len(images) / 2, 2):
            for image in unlabelled:
                split.note(Kind.UNFINISHED, image, image)
        return split

    def _match(
        self, paths: list[str], named_in: Callable[[str], str | None], find: Callable[[str, str], str | None]
    ) -> None:
        """Pairs each with the image that ``find(folder, name)`` gives."""
        for path in paths:
            near, name = os.path.split(path)
            image = None
            with suppress(UserError):  # Of a.jpg and a.png, the name inside may tell which is meant.
                image = find(near, name)
            try:
                image = image or find(near, (parts(named_in(path) or name) or [name])[-1])
            except UserError as error:
                self.doubts.append(f"{path}: {error}")
                continue
            (self.labels.setdefault(image, []) if image else self.orphans).append(path)
