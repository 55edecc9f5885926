"""Everything worth knowing about a data set before the first step of training."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from ..utils.text import table
from .dataset import Dataset
from .decoding import decode_all
from .fingerprints import DIGEST, fingerprints, group_scenes
from .problems import Kind, Problem, describe, grouped, raise_errors
from .sheet import contact_sheet
from .splits import TRAINING, role
from .views import FINEST_STRIDE, Tiling

__all__ = ["Report", "check_dataset", "contact_sheet"]

SMALL, ENOUGH, AMPLE = 16, 24, 32  # pixels of the input along an object's side
FEW_BOXES = 10  # a class with fewer does not decide the tile
MAX_EXAMPLES = 100


@dataclass
class Report:
    classes: list[str]
    splits: dict[str, dict]  # The counts of images, boxes and boxes_per_class.
    problems: list[Problem]

    @property
    def bad_images(self) -> set[str]:
        """The images that have errors, for ``Dataset.without``."""
        return {problem.image for problem in self.problems if problem.image and problem.kind.severity == "error"}

    def raise_errors(self) -> None:
        raise_errors(self.problems)

    def to_json(self) -> dict:
        problems = [
            dict(
                severity=kind.severity,
                kind=kind.name.lower(),
                split=split,
                count=len(messages),
                message=kind.heading,
                examples=messages[:MAX_EXAMPLES],
            )
            for kind, split, messages in grouped(self.problems)
        ]
        return dict(classes=self.classes, splits=self.splits, problems=problems)

    def summary(self) -> str:
        """A table of counts, then the problems. Plain text: print it without markup."""
        counts = self.splits.values()
        rows = [[key, *(f"{split[key]:,}" for split in counts)] for key in ("images", "boxes")]
        for name in self.classes:
            rows.append([f"  {name}", *(f"{split['boxes_per_class'].get(name, 0):,}" for split in counts)])
        return "\n".join([table(["", *self.splits], rows), "", *(describe(self.problems) or ["No problems found."])])


def check_dataset(
    dataset: Dataset, *, short_side: int, max_size: int, tile: int | None = None, splits: Collection[str] | None = None
) -> Report:
    """Counts and checks ``splits`` (all by default) for training at this image size, and on any tiles."""
    tiling = Tiling(tile, short_side, max_size)
    empty_classes = _classes_without_boxes(dataset)
    dataset = dataset if splits is None else dataset.only(splits)
    decoded, faults = decode_all(record["file_name"] for records in dataset.splits.values() for record in records)
    dataset.decoded.update(decoded)
    problems, counts = list(dataset.problems), {}
    for name, records in dataset.splits.items():
        found = Counter(annotation["category_id"] for record in records for annotation in record["annotations"])
        per_class = {dataset.classes[index]: found[index] for index in sorted(found)}
        counts[name] = dict(images=len(records), boxes=found.total(), boxes_per_class=per_class)
        for record in records:
            if (image := record["file_name"]) in faults:
                problems.append(Problem(Kind.BAD_IMAGE, faults[image], name, image))
            for kind, message in _record_problems(record, dataset.classes, tiling):
                problems.append(Problem(kind, f"{image}: {message}", name, image))
        problems += (Problem(Kind.NEEDS_TILES, message, name) for message in _advice_on_tiles(records, tiling))
        if found and all(max(a["bbox"]) <= 2 for record in records for a in record["annotations"]):
            message = f"{records[0]['file_name']} and all others: the boxes are fractions of the image. Give pixels."
            problems.append(Problem(Kind.BAD_LABELS, message, name))
    problems += [
        *empty_classes,
        *_untrained_splits(dataset),
        *_class_problems(dataset.classes, counts),
        *_duplicates(dataset, decoded),
    ]
    return Report(dataset.classes, counts, problems)


def _advice_on_tiles(records: list[dict], tiling: Tiling) -> Iterator[str]:
    """Where a quarter of the objects are small, and tiles would show them twice as large without enlarging a photo."""
    objects = [
        (annotation["bbox"], annotation["category_id"], scale)
        for record, scale in zip(records, map(tiling.scale, records), strict=True)
        for annotation in record["annotations"]
        if not annotation["iscrowd"]
    ]
    if not objects:
        return
    boxes, classes, scales = map(np.array, zip(*objects, strict=True))
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
    small = sides * scales < SMALL
    if small.mean() < 0.25:
        return
    usual = [np.median(sides[classes == index]) for index in np.flatnonzero(np.bincount(classes) >= FEW_BOXES)]
    shrinking = min([np.quantile(sides, 0.25) / AMPLE, *(side / ENOUGH for side in usual)])
    tile = max(tiling.size, 32 * round(tiling.size * shrinking / 32))
    if tiling.size / tile >= 2 * np.median(scales[small]):
        yield f"{small.mean():.0%} of the objects are under {SMALL} pixels once resized. Train with --tile {tile}."


def _record_problems(record: dict, classes: list[str], tiling: Tiling) -> Iterator[tuple[Kind, str]]:
    scale = tiling.scale(record)
    if min(record["height"], record["width"]) * scale < 1:
        yield Kind.BAD_IMAGE, f"{record['width']}x{record['height']} is under a pixel thin once resized. Cut it up."
    seen = set()
    for annotation in record["annotations"]:
        name, (x0, y0, x1, y1) = classes[annotation["category_id"]], annotation["bbox"]
        width, height = (x1 - x0) * scale, (y1 - y0) * scale
        if min(width, height) < FINEST_STRIDE and not annotation["iscrowd"]:
            yield Kind.TOO_SMALL, f"{name!r} at ({x0:.0f}, {y0:.0f}) is {width:.1f}x{height:.1f} once resized"
        if (box := (name, x0, y0, x1, y1)) in seen:
            yield Kind.REPEATED, f"{name!r} at ({x0:.0f}, {y0:.0f})"
        seen.add(box)


def _classes_without_boxes(dataset: Dataset) -> list[Problem]:
    used = {a["category_id"] for records in dataset.splits.values() for r in records for a in r["annotations"]}
    names = [name for index, name in enumerate(dataset.classes) if index not in used]
    return [Problem(Kind.CLASSES, f"{name!r} has no boxes in any split") for name in names]


def _untrained_splits(dataset: Dataset) -> Iterator[Problem]:
    """Labelled images beside the training split, which a user may expect to be trained on."""
    training = [name for name in dataset.splits if role(name) in TRAINING]
    for name, records in dataset.splits.items():
        if training and records and not role(name) and not any(dataset.lies_within(name, t) for t in training):
            message = f"{records[0]['file_name']} and the rest of the split '{name}' ({len(records):,} images)"
            yield Problem(Kind.UNUSED, f"{message}: are outside '{training[0]}', so not trained on")


def _class_problems(classes: list[str], counts: dict[str, dict]) -> Iterator[Problem]:
    spellings = defaultdict(list)
    for name in classes:
        spellings["".join(name.casefold().replace("_", " ").replace("-", " ").split())].append(name)
    for names in spellings.values():
        if len(names) > 1:
            yield Problem(
                Kind.CLASSES, f"{' and '.join(map(repr, names))} are separate classes; rename if they are one"
            )
    training = [split for name, split in counts.items() if role(name) in TRAINING]
    learnt = {name for split in training for name in split["boxes_per_class"]}
    for split_name, split in counts.items() if training else ():
        for name in split["boxes_per_class"]:
            if name not in learnt:
                yield Problem(Kind.CLASSES, f"{name!r} has no boxes in the training split", split_name)


def _duplicates(dataset: Dataset, decoded: dict[str, bytes]) -> Iterator[Problem]:
    """Near-duplicates in two splits. A split is never validated on one that it contains, as trainval contains val."""
    if len(dataset.splits) < 2:
        return
    places = [(name, r) for name, records in dataset.splits.items() for r in records if r["file_name"] in decoded]
    prints = fingerprints([record for _, record in places], decoded, with_boxes=False)
    groups = group_scenes(prints, [record["file_name"] for _, record in places]).tolist()
    pairs = permutations(dataset.splits, 2)
    nested = {pair for pair in pairs if dataset.lies_within(*pair) and "test" not in map(role, pair)}
    first: dict[int, dict[str, str]] = defaultdict(dict)  # The first image of each group, in each split.
    for group, (name, record) in zip(groups, places, strict=True):
        image = record["file_name"]
        first[group].setdefault(name, image)
        for other, copy in first[group].items():
            if other != name and not {(name, other), (other, name)} & nested:
                likeness = "the same as" if decoded[image][DIGEST] == decoded[copy][DIGEST] else "a near-duplicate of"
                yield Problem(Kind.DUPLICATE, f"{image}: {likeness} {copy} in {other}", name)
                break
