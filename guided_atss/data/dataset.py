"""A user's data set: splits of Detectron2 records under one table of classes."""

import gc
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..utils.console import logger
from ..utils.errors import UserError, did_you_mean
from .decoding import decode_all
from .fingerprints import fingerprints
from .formats.detect import read_path
from .formats.labels import Split, distinct_ids
from .holdout import History, hold_out, unseen
from .joining import join
from .problems import Kind, Problem, raise_errors
from .splits import SCORING, in_order, role


class Sides(NamedTuple):
    train: list[dict]
    val: list[dict]
    set_aside: bool  # Whether ``val`` was drawn from the training split.
    notes: list[str]  # For the user.


@dataclass
class Dataset:
    classes: list[str]
    category_ids: list  # The user's id of each class.
    splits: dict[str, list[dict]] = field(repr=False)
    problems: list[Problem] = field(default_factory=list, repr=False)
    registered: bool = False  # Then the user has named each split.
    undivided: frozenset[str] = field(default=frozenset(), repr=False)  # Joined images whose set has no val.
    decoded: dict[str, bytes] = field(default_factory=dict, repr=False, compare=False)  # See ``decode_all``.

    def split_name(self, name: str | None = None) -> str:
        """The stored name for ``name``, where "val" also finds "valid"; for None, that of the split to score."""
        if name is None:
            return self._with_role("val") or self._with_role("test") or self._only(self._in_use(), "to score")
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
        if not train:
            choices = [name for name in self.splits if not role(name) and name != val]
            if named := self._with_role("train") or self._with_role("trainval"):
                # With no split for scoring, "train" may be a class like "bus" and "car".
                doubtful = not any(role(name) in SCORING for name in self.splits)
                choices = [named, *(name for name in choices if doubtful and not self.lies_within(name, named))]
            train = self._only(choices or self._in_use(), "to train on")
        train = self.split_name(train)
        if not val and role(train) != "trainval":
            val = self._with_role("val")
            if val and self.lies_within(val, train):
                val = None
        return [train, val] if val else [train]

    def training_splits(self, train: str | None = None, val: str | None = None) -> tuple[list[dict], list[dict]]:
        """Training and validation records that share no image. Lacking the second, a part of the first is set aside."""
        sides = self.sides(train, val, History())
        for note in sides.notes:
            logger.warning("%s", note)
        return sides.train, sides.val

    def sides(self, train: str | None, val: str | None, history: History) -> Sides:
        """``training_splits`` for a model with this history. A ``val`` that is asked for by name stays whole."""
        whole = bool(val) or self.registered
        train, *vals = names = self.training_split_names(train, val)
        for name in names:
            if not _has_boxes(self.split(name)):
                raise UserError(f"The split '{name}' has no boxes. Check that its labels are in the data folder.")
        records = self.splits[train]
        if not vals:
            return self._set_aside(train, history, "No separate validation split")
        [val] = vals
        if shared := self._files(train) & self._files(val):
            raise UserError(
                f"The splits '{train}' and '{val}' share {len(shared):,} images, such as {min(shared)}, "
                "so scores would flatter. Choose a validation split that training does not see."
            )
        scored = self.splits[val]
        if whole:
            return Sides(records, scored, False, self._flattery(val, history))
        records, held = self._set_aside_undivided(records, history)
        known = history.extended(self.fingerprints(records))
        fresh = list(compress(scored, unseen(scored, self.fingerprints(scored), known, whole_scenes=False)))
        if not _has_boxes(fresh):
            return self._set_aside(train, history, f"'{val}' holds only copies of training images")
        note = f"{len(scored) - len(fresh)} of the {len(scored)} images of '{val}' are copies of training images"
        notes = [f"{note}, and are left out. --val-split {val} keeps them."] if len(fresh) < len(scored) else []
        if held:
            notes.append(f"{len(held)} images of the sets that have no validation split are set aside too.")
        return Sides(records, fresh + held, bool(held), notes)

    def with_undivided_in(self, name: str) -> "Dataset":
        """For scoring joined sets: one with no validation split stands whole in its place, as it would alone."""
        if not self.undivided or role(name) != "val" or "train" not in self.splits:
            return self
        extra = [record for record in self.splits["train"] if record["file_name"] in self.undivided]
        problems = [p._replace(split=name) if p.image in self.undivided else p for p in self.problems]
        return replace(self, splits=self.splits | {name: self.splits[name] + extra}, problems=problems)

    def fingerprints(self, records: list[dict]) -> np.ndarray:
        self.decoded.update(decode_all(r["file_name"] for r in records if r["file_name"] not in self.decoded)[0])
        return fingerprints(records, self.decoded)

    def lies_within(self, name: str, other: str) -> bool:
        """Whether a split has images, and another lists all of the same files."""
        return 0 < len(self.splits[name]) <= len(self.splits[other]) and self._files(name) <= self._files(other)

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
        ids = distinct_ids(names, dict(zip(self.classes, self.category_ids, strict=True)))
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

    def _flattery(self, name: str, history: History) -> list[str]:
        """The note for a validation split that stays whole, if earlier training has seen a part of it."""
        records = self.splits[name]
        if not len(history.trained):
            return []
        seen = (~unseen(records, self.fingerprints(records), history, whole_scenes=False)).sum()
        note = f"These weights trained on {seen} of the {len(records)} images of '{name}', so its scores flatter them."
        return [note] if seen else []

    def _set_aside(self, name: str, history: History, reason: str) -> Sides:
        records = self.splits[name]
        chosen, fixed_camera = hold_out(records, self.fingerprints(records), history)
        kept, held = list(compress(records, ~chosen)), list(compress(records, chosen))
        if not _has_boxes(held):
            if sum(bool(record["annotations"]) for record in records) == 1:
                raise UserError(f"The split '{name}' has one labelled photo. Label more, so that some can validate.")
            cause = "were trained on before, or are" if len(history.trained) else "are"
            raise UserError(
                f"{reason}, and the labelled photos of '{name}' {cause} near-duplicates of each other, so none can "
                "validate. Add photos of other scenes, or put some in a folder 'val' and give --val-split val."
            )
        notes = [f"{reason}: {len(held)} of the {len(records)} images of '{name}' are set aside."]
        if fixed_camera:
            notes.append("Nearly all photos show one scene, so the scores hold for that scene only.")
        return Sides(kept, held, True, notes)

    def _set_aside_undivided(self, records: list[dict], history: History) -> tuple[list[dict], list[dict]]:
        if not (pool := [record for record in records if record["file_name"] in self.undivided]):
            return records, []
        others = [record for record in records if record["file_name"] not in self.undivided]
        chosen, _ = hold_out(pool, self.fingerprints(pool), history.extended(self.fingerprints(others)))
        return others + list(compress(pool, ~chosen)), list(compress(pool, chosen))

    def _files(self, name: str) -> set[str]:
        return {record["file_name"] for record in self.splits[name]}

    def _in_use(self) -> list[str]:
        """All splits but the empty ones for scoring. One that an error has emptied stays, so that the error is told."""
        broken = {problem.split for problem in self.problems if problem.kind.severity == "error"}
        names = [
            name for name, records in self.splits.items() if records or name in broken or role(name) not in SCORING
        ]
        return names or list(self.splits)

    def _with_role(self, wanted: str) -> str | None:
        names = [name for name in self._in_use() if role(name) == wanted]
        return self._only([wanted] if wanted in names else names, f"as '{wanted}'") if names else None

    @staticmethod
    def _only(names: list[str], purpose: str) -> str:
        if len(names) > 1:
            raise UserError(f"Name the split {purpose}: {' or '.join(names)}.")
        return names[0]


def _has_boxes(records: list[dict]) -> bool:
    return any(record["annotations"] for record in records)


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
def load_dataset(source: str | Path | Sequence[str | Path]) -> Dataset:
    """Reads a folder, a file of labels, or registered names joined by commas. A list of them is joined into one."""
    if not isinstance(source, str | Path):
        datasets = {str(one): load_dataset(one) for one in source}
        return join(datasets) if len(datasets) > 1 else datasets.popitem()[1]
    path = os.path.abspath(os.path.expanduser(source))
    if source and os.path.exists(path):
        return _assemble(*read_path(path))
    if isinstance(source, Path) or os.sep in source:
        raise UserError(f"{source}: no such folder or file. Check the path.")
    from .formats.registered import read_registered

    return replace(_assemble([read_registered(name.strip()) for name in source.split(",")], []), registered=True)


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
        if not split.records and not split.problems:
            problems.append(Problem(Kind.EMPTY, ", ".join([split.name, *split.files])))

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
    return Dataset(classes, distinct_ids(classes, declared), records, list(dict.fromkeys(problems)))
