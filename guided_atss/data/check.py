"""Everything worth knowing about a data set before the first step of training."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ..utils.text import table
from .dataset import Dataset
from .decoding import decode_all
from .images import resize_scale
from .problems import Kind, Problem, describe, grouped, raise_errors
from .sheet import contact_sheet
from .splits import role

__all__ = ["Report", "check_dataset", "contact_sheet"]

FINEST_STRIDE = 8  # A box thinner than this can fall between the anchor centres of every level.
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


def check_dataset(dataset: Dataset, *, short_side: int, max_size: int, splits: Collection[str] | None = None) -> Report:
    """Counts and checks ``splits`` (all by default) for training at this image size."""
    dataset = dataset if splits is None else dataset.only(splits)
    digests, faults = decode_all(record["file_name"] for records in dataset.splits.values() for record in records)
    problems, counts = list(dataset.problems), {}
    for name, records in dataset.splits.items():
        found = Counter(annotation["category_id"] for record in records for annotation in record["annotations"])
        per_class = {dataset.classes[index]: found[index] for index in sorted(found)}
        counts[name] = dict(images=len(records), boxes=found.total(), boxes_per_class=per_class)
        for record in records:
            if (image := record["file_name"]) in faults:
                problems.append(Problem(Kind.BAD_IMAGE, faults[image], name, image))
            for kind, message in _record_problems(record, dataset.classes, short_side, max_size):
                problems.append(Problem(kind, f"{image}: {message}", name, image))
        if found and all(max(a["bbox"]) <= 2 for record in records for a in record["annotations"]):
            message = f"{records[0]['file_name']} and all others: the boxes are fractions of the image. Give pixels."
            problems.append(Problem(Kind.BAD_LABELS, message, name))
    problems += [*_class_problems(dataset.classes, counts), *_duplicates(dataset, digests)]
    return Report(dataset.classes, counts, problems)


def _record_problems(record: dict, classes: list[str], short_side: int, max_size: int) -> Iterator[tuple[Kind, str]]:
    scale = resize_scale(record["height"], record["width"], short_side, max_size)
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


def _class_problems(classes: list[str], counts: dict[str, dict]) -> Iterator[Problem]:
    spellings = defaultdict(list)
    for name in classes:
        spellings["".join(name.casefold().replace("_", " ").replace("-", " ").split())].append(name)
    for names in spellings.values():
        if len(names) > 1:
            yield Problem(
                Kind.CLASSES, f"{' and '.join(map(repr, names))} are separate classes; rename if they are one"
            )
    training = [split for name, split in counts.items() if role(name) in ("train", "trainval")]
    learnt = {name for split in training for name in split["boxes_per_class"]}
    for split_name, split in counts.items() if training else ():
        for name in split["boxes_per_class"]:
            if name not in learnt:
                yield Problem(Kind.CLASSES, f"{name!r} has no boxes in the training split", split_name)


def _duplicates(dataset: Dataset, digests: dict[str, str]) -> Iterator[Problem]:
    """Equal files in two splits. A trainval split is meant to repeat train and val."""
    first: dict[str, dict[str, str]] = defaultdict(dict)
    for name, records in dataset.splits.items():
        for image in (record["file_name"] for record in records if record["file_name"] in digests):
            copies = first[digests[image]]
            copies.setdefault(name, image)
            for other, copy in copies.items():
                roles = {role(name), role(other)}
                if other != name and not (copy == image and "trainval" in roles and "test" not in roles):
                    yield Problem(Kind.DUPLICATE, f"{image}: the same as {copy} in {other}", name)
                    break
