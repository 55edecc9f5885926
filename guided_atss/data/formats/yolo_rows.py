"""The rows of YOLO label files: a class number, then a box, a polygon, or a box with keypoints."""

from collections.abc import Iterable
from typing import NamedTuple

from ...utils.errors import UserError
from .labels import Box, number, polygon_box
from .reading import read_lines
from .yolo_yaml import MAX_CLASSES

MARGIN = 0.02  # of the image, by which a keypoint may lie outside its box


class Row(NamedTuple):
    where: str
    label: float
    values: list[float]


def read_rows(path: str) -> list[Row]:
    rows = []
    for where, line in read_lines(path):
        if line.startswith("#"):
            continue
        label, *values = line.split()
        if len(values) < 4:
            raise _malformed(where)
        rows.append(Row(where, number(label, where, "the class"), [number(v, where, "a coordinate") for v in values]))
    return rows


def to_box(row: Row, names: dict[int, str], keypoints: bool) -> Box:
    where, label, values = row
    if keypoints:
        values = values[:4]
    if len(values) % 2:
        raise _malformed(where)
    if not label.is_integer() or int(label) not in (names or range(MAX_CLASSES)):
        last = max(names, default=MAX_CLASSES - 1)
        raise UserError(f"{where}: there is no class {label:g}. Use 0 to {last}, or add it to the class names.")
    if not all(-0.5 <= value <= 1.5 for value in values):
        raise UserError(f"{where}: has values outside 0 to 1. Divide pixels by the image's size.")
    name = names.get(int(label), str(int(label)))
    return Box(where, name, _corners(values)) if len(values) == 4 else polygon_box(where, name, values)


def hold_keypoints(rows: Iterable[Row]) -> bool:
    """Whether a set's long rows are boxes with keypoints, and not polygons. Refuses a set that may be either."""
    rows = [row for row in rows if len(row.values) > 5]
    if len({len(row.values) for row in rows}) != 1:
        return False
    length, flags = len(rows[0].values), {flag for row in rows for flag in row.values[6::3]}
    if length % 3 == 1 and flags <= {0, 1, 2} and (length % 2 or 2 in flags):  # Each point has its visibility.
        return True
    if length % 2 or all(_is_parallelogram(row.values) for row in rows):
        return False
    fitting = [row for row in rows if _box_holds_points(row.values)]
    # In a polygon the width and height would be a corner, and one far from all of the others.
    telling = [row for row in fitting if not _inside(row.values[2:4], _corners(row.values))]
    if len(fitting) == len(rows) and telling:
        return True
    if len(fitting) == len(rows) or len(telling) >= len(rows) / 2:
        raise UserError(
            f"{fitting[0].where}: may be a polygon, or a box with keypoints. Say which in data.yaml: 'task: segment', "
            f"or 'kpt_shape: [{length // 2 - 2}, 2]'."
        )
    return False


def _malformed(where: str) -> UserError:
    return UserError(
        f"{where}: is not 'class x y width height', nor a class and a polygon's points. "
        "Separate the values by spaces, and delete any other column."
    )


def _corners(values: list[float]) -> list[float]:
    x, y, width, height = values[:4]
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def _inside(point: Iterable[float], corners: list[float]) -> bool:
    x, y = point
    return corners[0] - MARGIN <= x <= corners[2] + MARGIN and corners[1] - MARGIN <= y <= corners[3] + MARGIN


def _box_holds_points(values: list[float]) -> bool:
    """A keypoint that is not visible is written as zeros."""
    corners, image = _corners(values), [0.0, 0.0, 1.0, 1.0]
    points = [point for point in zip(values[4::2], values[5::2], strict=True) if any(point)]
    return _inside(corners[:2], image) and _inside(corners[2:], image) and all(_inside(p, corners) for p in points)


def _is_parallelogram(values: list[float]) -> bool:
    """As the four corners of a turned box are."""
    return len(values) == 8 and all(abs(a + c - b - d) < 1e-3 for a, b, c, d in (values[0::2], values[1::2]))
