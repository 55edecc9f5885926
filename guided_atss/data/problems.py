"""What can be wrong with a data set, and how it is told."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from ..utils.errors import UserError
from ..utils.text import printable


class Kind(Enum):
    """Severity and heading. An error stops the use of its split; a warning says what was done instead."""

    BAD_LABELS = "error", "labels that cannot be read"
    BAD_IMAGE = "error", "images that cannot be used"
    BAD_BOX = "error", "boxes with swapped corners or no finite value; correct or delete them"
    WRONG_SIZE = "error", "images of another size than their labels state; restore the originals or export again"
    UNFINISHED = "error", "folders where most images have no label file; remove them, or give each an empty one"
    CLIPPED = "warning", "boxes clipped to the image"
    DROPPED = "warning", "boxes dropped, having no area inside the image"
    MASK_DROPPED = "warning", "malformed masks dropped; their boxes are kept"
    SHAPES = "warning", "shapes passed over, which outline no object"
    TURNED = "warning", "photos labelled before their EXIF rotation; the boxes are turned with them"
    EXIF = "warning", "photos with an EXIF rotation; the boxes are taken to be on the upright picture"
    UNLABELLED = "warning", "images with no label file, used as background; remove them if they show objects"
    UNUSED = "warning", "files not used"
    EMPTY = "warning", "splits with no images, which count as absent"
    LVIS = "warning", "LVIS's lists of absent and partly labelled classes are not used: scores are by COCO's rules"
    SKIPPED = "warning", "images skipped on request"
    CLASSES = "warning", "doubts about the classes"
    NEEDS_TILES = "warning", "splits whose objects are too small to be seen in a whole photo"
    TOO_SMALL = "warning", "objects that may hold no anchor centre at this image size; a larger size helps"
    REPEATED = "warning", "boxes, counted once, that repeat another exactly"
    DUPLICATE = "warning", "images with a copy or a near-duplicate in another split"

    def __init__(self, severity: str, heading: str) -> None:
        self.severity, self.heading = severity, heading


class Problem(NamedTuple):
    kind: Kind
    message: str  # Starts with the file and the place in it.
    split: str | None = None  # None concerns the whole set.
    image: str | None = None  # Set where leaving this image out would fix an error.


def grouped(problems: Iterable[Problem]) -> list[tuple[Kind, str | None, list[str]]]:
    """The messages of each kind and split, errors first."""
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.kind, problem.split].append(problem.message)
    return [(kind, split, groups[kind, split]) for kind in Kind for other, split in groups if other is kind]


def describe(problems: Iterable[Problem], examples: int = 3) -> list[str]:
    """Lines that count each kind of problem and show its first cases."""
    lines = []
    for kind, split, messages in grouped(problems):
        lines.append(f"{kind.severity}{f' in {split}' if split else ''}: {kind.heading} ({len(messages):,})")
        lines += [f"    {message}" for message in messages[:examples]]
        if len(messages) > examples:
            lines.append(f"    and {len(messages) - examples:,} more")
    return [printable(line) for line in lines]


class DataError(UserError):
    problems: list[Problem]


def raise_errors(problems: Iterable[Problem]) -> None:
    if errors := [problem for problem in problems if problem.kind.severity == "error"]:
        error = DataError("\n".join(["The data needs fixing.", *describe(errors, examples=10)]))
        error.problems = errors
        raise error
