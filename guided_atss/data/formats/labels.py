"""What every reader yields, and the one way from there to Detectron2's records."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, cycle
from typing import Any, NamedTuple

from ...utils.errors import UserError
from ..images import read_header
from ..problems import Kind, Problem

XYXY_ABS = 0  # BoxMode.XYXY_ABS, without importing Detectron2.
ROUNDING = 1.0  # Pixels that a box may overhang the image without being counted as clipped.


class Box(NamedTuple):
    where: str
    name: str
    corners: Sequence[float]  # x0, y0, x1, y1
    crowd: bool = False
    area: float | None = None
    segmentation: Any = None


@dataclass
class Sample:
    """An image and its labels as the source states them."""

    where: str
    image: str
    source_id: int | str
    boxes: list[Box] = field(default_factory=list)
    size: tuple[float, float] | None = None  # Width and height, if stated.
    relative: bool = False  # Whether the corners are fractions of the image.


class Entry(NamedTuple):
    """An image in a file that names it."""

    where: str
    names: list[str]  # What it may be called, in the order to try.
    fill: Callable[[Sample], None]  # Sets the size and the boxes. A box with no corners is a shape to pass over.
    subset: str = ""


class Document(NamedTuple):
    entries: list[Entry]
    classes: Sequence[str] = ()  # If it declares any.
    fault: str = ""


@dataclass
class Split:
    """Collects one split. Faults are noted, not raised, so that one report has them all."""

    name: str
    categories: list[tuple[str, int | str]] = field(default_factory=list)  # Declared names, and the user's ids.
    records: list[dict] = field(default_factory=list)  # Their "category_id" is a name until the classes are known.
    problems: list[Problem] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # The COCO file or the lists that it was read from.
    _sources: dict[str, str] = field(default_factory=dict)

    def note(self, kind: Kind, message: str, image: str | None = None) -> None:
        self.problems.append(Problem(kind, message, self.name, image))

    def rename(self, name: str) -> None:
        self.problems = [problem._replace(split=problem.split and name) for problem in self.problems]
        self.name = name

    def name_by_path_if_needed(self, relative: Callable[[str], str]) -> None:
        """A file's stem serves as its id unless two have the same."""
        if len({record["source_id"] for record in self.records}) < len(self.records):
            for record in self.records:
                record["source_id"] = relative(record["file_name"])

    def declare(self, categories: Iterable[tuple[str, int | str]], where: str) -> None:
        """Adds the classes of one table."""
        ids: dict[str, int | str] = {}
        for name, source_id in categories:
            if name in ids:
                message = f"{where}: {ids[name]} and {source_id} are both named {name!r}, and count as one class"
                self.problems.append(Problem(Kind.CLASSES, message))
            ids[name] = source_id
        self.categories += ids.items()

    @contextmanager
    def noting(self, kind: Kind, where: str = "", image: str | None = None) -> Iterator[None]:
        """Turns a UserError in the block into a problem."""
        try:
            yield
        except UserError as error:
            self.note(kind, f"{where}: {error}" if where else str(error), image)

    def add(self, sample: Sample) -> None:
        """Measures the image, settles which way up it was labelled, and keeps the boxes that lie in it."""
        image = sample.image
        if image in self._sources:
            first = self._sources[image]
            return self.note(Kind.BAD_LABELS, f"{sample.where}: {image} is also labelled by {first}. Keep one.", image)
        self._sources[image] = sample.where
        try:
            width, height, orientation = read_header(image)
        except UserError as error:
            return self.note(Kind.BAD_IMAGE, str(error), image)

        boxes = sample.boxes
        if sample.relative:
            boxes = [_scaled(box, width, height) for box in boxes]
        if sample.size in (None, (width, height)):
            if orientation != 1 and boxes:
                self.note(Kind.EXIF, f"{image}: orientation {orientation}", image)
        elif orientation >= 5 and sample.size == (height, width):
            self.note(Kind.TURNED, f"{image}: orientation {orientation}")
            boxes = [_turned(box, orientation, width, height) for box in boxes]
        else:
            stated = "{:g}x{:g}".format(*sample.size or ())
            return self.note(Kind.WRONG_SIZE, f"{sample.where}: says {stated}, but {image} is {width}x{height}", image)

        annotations = [found for box in boxes if (found := self._annotation(box, image, width, height))]
        self.records.append(
            dict(file_name=image, height=height, width=width, source_id=sample.source_id, annotations=annotations)
        )

    def _annotation(self, box: Box, image: str, width: float, height: float) -> dict | None:
        def note(kind: Kind) -> None:
            corners = ", ".join(f"{value:g}" for value in box.corners)
            self.note(kind, f"{box.where}: {box.name!r} with corners ({corners}) in {width}x{height}", image)

        x0, y0, x1, y1 = box.corners
        if not math.isfinite(x0 + y0 + x1 + y1) or x1 < x0 or y1 < y0:
            note(Kind.BAD_BOX)
            return None
        bbox = [max(0.0, x0), max(0.0, y0), min(float(width), x1), min(float(height), y1)]
        if bbox[2] <= bbox[0] or bbox[3] <= bbox[1]:
            note(Kind.DROPPED)
            return None
        if max(-x0, -y0, x1 - width, y1 - height) > ROUNDING:
            note(Kind.CLIPPED)
        annotation = dict(bbox=bbox, bbox_mode=XYXY_ABS, category_id=box.name, iscrowd=int(box.crowd))
        if box.area:
            annotation["area"] = box.area
        if box.segmentation and (mask := valid_mask(box.segmentation, [height, width])):
            annotation["segmentation"] = mask
        elif box.segmentation not in (None, [], [[]], {}, ""):
            note(Kind.MASK_DROPPED)
        return annotation


def images_of(splits: list[Split]) -> set[str]:
    return {record["file_name"] for split in splits for record in split.records}


@contextmanager
def malformed(where: str) -> Iterator[None]:
    """Around the reading of nested values, any of which may be missing or of the wrong type."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{where}: has no {error}. Export it again.") from None
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        raise UserError(f"{where}: is not as its format requires ({error}). Export it again.") from None


def class_name(value: object, where: str) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise UserError(f"{where}: a class has no name. Give it one.")
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def distinct_ids(names: list[str], known: dict) -> list:
    """The known id of each name, or a new one where it has none or an earlier name has taken it."""
    fresh = count(1 + max((value for value in known.values() if isinstance(value, int)), default=0))
    taken: dict = {}
    for name in names:
        taken[known[name] if name in known and known[name] not in taken else next(fresh)] = name
    return list(taken)


def number(value: Any, where: str, what: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        found = "missing" if value is None else f"{value!r:.40}"
        raise UserError(f"{where}: {what} is {found}. Write a number there, with a point for decimals.") from None


def stated_size(width: Any, height: Any, where: str) -> tuple[float, float] | None:
    """Tools that could not measure an image write nothing, or zeros."""
    size = number(width or 0, where, "the width"), number(height or 0, where, "the height")
    return size if all(size) else None


def bounds(polygon: Sequence[float]) -> list[float]:
    xs, ys = polygon[0::2], polygon[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def polygon_box(where: str, name: str, polygon: list[float]) -> Box:
    return Box(where, name, bounds(polygon), segmentation=[polygon])


def joined(boxes: Iterable[tuple[Box, Any]]) -> list[Box]:
    """Given each box with its group or None: the polygons of one class and group are the parts of one object."""
    objects: dict[Any, Box] = {}
    for index, (box, group) in enumerate(boxes):
        key = (box.name, group) if box.segmentation and group is not None else index
        if first := objects.get(key):
            corners = bounds([*first.corners, *box.corners])
            box = first._replace(corners=corners, segmentation=first.segmentation + box.segmentation)
        objects[key] = box
    return list(objects.values())


def ellipse_bounds(x: float, y: float, rx: float, ry: float, degrees: float) -> list[float]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    dx, dy = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    return [x - dx, y - dy, x + dx, y + dy]


def rotated_bounds(corners: Sequence[float], degrees: float) -> list[float]:
    """The upright box round one that is turned about its centre. Swapped corners stay, to be refused."""
    x0, y0, x1, y1 = corners
    if x1 < x0 or y1 < y0:
        return list(corners)
    angle = math.radians(degrees) if math.isfinite(degrees) else math.nan
    cos, sin = (round(abs(function(angle)), 12) for function in (math.cos, math.sin))
    width, height = cos * (x1 - x0) + sin * (y1 - y0), sin * (x1 - x0) + cos * (y1 - y0)
    return [(x0 + x1 - width) / 2, (y0 + y1 - height) / 2, (x0 + x1 + width) / 2, (y0 + y1 + height) / 2]


def valid_mask(mask: Any, size: list[float] | None = None) -> list | dict | None:
    """A run-length mask of this height and width, or those polygons that have three points or more."""
    with suppress(TypeError, OverflowError):
        if isinstance(mask, dict):
            return mask if "counts" in mask and list(mask.get("size", ())) == size else None
        return [xy for xy in mask or () if len(xy) >= 6 and len(xy) % 2 == 0 and math.isfinite(sum(xy))]
    return None


def _scaled(box: Box, width: int, height: int) -> Box:
    def scale(xy: Sequence[float]) -> list[float]:
        return [value * side for value, side in zip(xy, cycle((width, height)))]

    return box._replace(corners=scale(box.corners), segmentation=box.segmentation and [*map(scale, box.segmentation)])


def _turned(box: Box, orientation: int, width: int, height: int) -> Box:
    """Moves a box from the stored frame to the upright one of this size, for EXIF orientations 5 to 8."""
    flip_x, flip_y = orientation in (6, 7), orientation in (7, 8)

    def turn(xy: Sequence[float]) -> list[float]:
        points = zip(xy[1::2], xy[0::2], strict=True)
        return [value for x, y in points for value in (width - x if flip_x else x, height - y if flip_y else y)]

    x0, y0, x1, y1 = turn(box.corners)
    corners = (x1 if flip_x else x0, y1 if flip_y else y0, x0 if flip_x else x1, y0 if flip_y else y1)
    polygons = [turn(polygon) for polygon in valid_mask(box.segmentation) or ()]
    return box._replace(corners=corners, segmentation=polygons or box.segmentation)
