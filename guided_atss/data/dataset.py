"""A user's data set: splits of Detectron2 records under one table of classes."""

import gc
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from ..utils.console import logger
from ..utils.errors import UserError, did_you_mean
from .formats.detect import read_path
from .formats.labels import Split
from .problems import Kind, Problem, raise_errors
from .splits import hold_out, in_order, role


@dataclass
class Dataset:
    classes: list[str]
    category_ids: list  # The user's id of each class.
    splits: dict[str, list[dict]] = field(repr=False)
    problems: list[Problem] = field(default_factory=list, repr=False)

    def split_name(self, name: str | None = None) -> str:
        """The stored name for ``name``, where "val" also finds "valid"; for None, that of the split to score."""
        if name is None:
            return self._with_role("val") or self._with_role("test") or self._only(list(self.splits), "to score")
        if found := name if name in self.splits else self._with_role(name.lower()):
            return found
        raise UserError(f"No split '{name}': the data has {', '.join(self.splits)}.{did_you_mean(name, self.splits)}")

    def split(self, name: str | None = None) -> list[dict]:
        """The records of a split. One that has errors is refused."""
        name = self.split_name(name)
        raise_errors(problem for problem in self.problems if problem.split in (name, None))
        if not self.splits[name]:
            raise UserError(f"The split '{name}' has no images. Choose another of {', '.join(self.splits)}.")
        return self.splits[name]

    def training_split_names(self, train: str | None = None, val: str | None = None) -> list[str]:
        """The stored splits that ``training_splits`` draws on: the training one, then any validation one."""
        val = val and self.split_name(val)
        if not (train := train or self._with_role("train") or self._with_role("trainval")):
            unnamed = [name for name in self.splits if not role(name) and name != val]
            train = self._only(unnamed or list(self.splits), "to train on")
        train = self.split_name(train)
        if not val and role(train) != "trainval":
            val = self._with_role("val")
            if val and self.splits[val] and self._files(val) <= self._files(train):
                val = None
        return [train, val] if val else [train]

    def training_splits(self, train: str | None = None, val: str | None = None) -> tuple[list[dict], list[dict]]:
        """Training and validation records that share no image. Lacking the second, a seeded part is set aside."""
        train, *vals = self.training_split_names(train, val)
        for name in train, *vals:
            if not any(record["annotations"] for record in self.split(name)):
                raise UserError(f"The split '{name}' has no boxes. Check that its labels are in the data folder.")
        records = self.splits[train]
        if vals:
            if shared := self._files(train) & self._files(vals[0]):
                raise UserError(
                    f"The splits '{train}' and '{vals[0]}' share {len(shared):,} images, such as {min(shared)}, "
                    "so scores would flatter. Choose a validation split that training does not see."
                )
            return records, self.splits[vals[0]]
        kept, held = hold_out(records)
        if not any(record["annotations"] for record in held):
            raise UserError(f"The split '{train}' has one labelled photo. Label more, so that some can validate.")
        logger.warning(
            "No separate validation split: %d of the %d images of '%s' are set aside.", len(held), len(records), train
        )
        return kept, held

    def with_classes(self, names: list[str]) -> "Dataset":
        """The same data, numbered by another list of classes, such as a checkpoint's."""
        if (names := list(names)) == self.classes:
            return self
        index = {name: position for position, name in enumerate(names)}

        def renumbered(annotation: dict) -> dict:
            if (name := self.classes[annotation["category_id"]]) not in index:
                raise UserError(
                    f"The data has boxes of '{name}', which is not among the model's classes: {', '.join(names)}."
                    f"{did_you_mean(name, names)} Rename the class, or train on this data."
                )
            return annotation | {"category_id": index[name]}

        splits = {
            name: [record | {"annotations": list(map(renumbered, record["annotations"]))} for record in records]
            for name, records in self.splits.items()
        }
        ids = _distinct_ids(names, dict(zip(self.classes, self.category_ids, strict=True)))
        return replace(self, classes=names, category_ids=ids, splits=splits)

    def only(self, names: Collection[str]) -> "Dataset":
        """These splits and their problems, under the same classes."""
        splits = {name: self.splits[name] for name in map(self.split_name, names)}
        return replace(self, splits=splits, problems=[p for p in self.problems if p.split in (None, *splits)])

    def without(self, images: Collection[str]) -> "Dataset":
        """Leaves out these images and their errors, and counts them as skipped. See ``Report.bad_images``."""
        images = set(images)
        splits = {name: [r for r in records if r["file_name"] not in images] for name, records in self.splits.items()}
        problems = [problem for problem in self.problems if problem.image not in images]
        return replace(self, splits=splits, problems=problems + [Problem(Kind.SKIPPED, i) for i in sorted(images)])

    def _files(self, name: str) -> set[str]:
        return {record["file_name"] for record in self.splits[name]}

    def _with_role(self, wanted: str) -> str | None:
        names = [wanted] if wanted in self.splits else [name for name in self.splits if role(name) == wanted]
        return self._only(names, f"as '{wanted}'") if names else None

    @staticmethod
    def _only(names: list[str], purpose: str) -> str:
        if len(names) > 1:
            raise UserError(f"Name the split {purpose}: {' or '.join(names)}.")
        return names[0]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """On a set of COCO's size, the garbage collector would spend a quarter of the time searching live records."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def load_dataset(source: str | Path) -> Dataset:
    """Reads a folder, a COCO .json, a YOLO .yaml, or registered data sets whose names are joined by commas."""
    path = os.path.abspath(os.path.expanduser(source))
    if source and os.path.exists(path):
        return _assemble(*read_path(path))
    if isinstance(source, Path) or os.sep in source:
        raise UserError(f"{source}: no such folder or file. Check the path.")
    from .formats.registered import read_registered

    return _assemble([read_registered(name.strip()) for name in source.split(",")], [])


def _assemble(parts: list[Split], problems: list[Problem]) -> Dataset:
    """Numbers classes and images. Declared classes keep their order, and the others follow by name."""
    splits = {split.name: split for split in parts}
    if repeated := [split.name for split in parts if splits[split.name] is not split]:
        raise UserError(f"The split '{repeated[0]}' is given twice. Keep one of its lists or names.")
    splits = {name: splits[name] for name in in_order(list(splits))}
    declared: dict[str, int | str] = {}
    for split in splits.values():
        for name, source_id in dict(split.categories).items():
            if declared.setdefault(name, source_id) != source_id:
                split.note(Kind.CLASSES, f"{name!r} has the id {source_id} here; results use {declared[name]}")
        problems += split.problems

    annotations = [a for split in splits.values() for record in split.records for a in record["annotations"]]
    classes = [*declared, *sorted({annotation["category_id"] for annotation in annotations} - declared.keys())]
    index = {name: position for position, name in enumerate(classes)}
    for annotation in annotations:
        annotation["category_id"] = index[annotation["category_id"]]
    for split in splits.values():
        own = len({r["source_id"] for r in split.records if type(r["source_id"]) is int}) == len(split.records)
        for position, record in enumerate(split.records, 1):
            record["image_id"] = record["source_id"] if own else position
    records = {name: split.records for name, split in splits.items()}
    return Dataset(classes, _distinct_ids(classes, declared), records, problems)


def _distinct_ids(names: list[str], known: dict) -> list:
    """The known id of each name, or a new one where it has none or an earlier name has taken it."""
    fresh = count(1 + max((value for value in known.values() if isinstance(value, int)), default=0))
    taken: dict = {}
    for name in names:
        taken[known[name] if name in known and known[name] not in taken else next(fresh)] = name
    return list(taken)
