"""CSV tables with a row for each box, whose columns are known by their headings."""

import csv
import io
import re
from collections import defaultdict
from functools import partial
from itertools import islice
from typing import NamedTuple

from ...utils.errors import UserError
from ..images import IMAGE_SUFFIXES
from .folder import suffix
from .labels import Box, Document, Entry, Sample, class_name, number, stated_size
from .reading import MAX_DOCUMENT_MIB, read_text

TITLE_ROWS = 10  # that may come before the headings
ONLY_CLASS = "object"  # of a table that has nothing but images and boxes

# Headings in lower case, with nothing but their letters and digits. The earlier of two is the likelier.
_HEADINGS = {
    "image": "filename imagefilename imagepath filepath imagename imagefile imgpath imgname image file path img "
    "frame imageid",
    "class": "classname labelname categoryname class label category name species classid categoryid",
    "x0": "xmin x1 minx left xtl bboxxmin",
    "y0": "ymin y1 miny top ytl bboxymin",
    "x1": "xmax x2 maxx right xbr bboxxmax",
    "y1": "ymax y2 maxy bottom ybr bboxymax",
    "cx": "xcenter centerx xcentre centrex cx xc",
    "cy": "ycenter centery ycentre centrey cy yc",
    "x": "bboxx boxx x",
    "y": "bboxy boxy y",
    "w": "bboxwidth boxwidth bboxw w",
    "h": "bboxheight boxheight bboxh h",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "crowd": "iscrowd isgroupof difficult",
    "score": "score confidence conf",
    "split": "split subset set",
}
_BOX_COLUMNS = ("x0", "y0", "x1", "y1"), ("cx", "cy", "w", "h"), ("x0", "y0", "w", "h"), ("x", "y", "w", "h")
_NO_HEADINGS = dict(image=0, x0=1, y0=2, x1=3, y1=4) | {"class": 5}  # As RetinaNet's trainers take it.

Row = tuple[str, dict[str, str]]  # The place, and the cell of each known column.


class Layout(NamedTuple):
    delimiter: str
    first_row: int
    length: int
    columns: dict[str, int]
    box: tuple[str, ...]


def recognises(head: str) -> bool:
    """A table of a model's detections is no table of labels. Open Images gives every label a confidence of 1."""
    if not (layout := _layout(head)):
        return False
    if "score" not in layout.columns:
        return True
    rows = islice(csv.reader(_lines(head), delimiter=layout.delimiter), layout.first_row, layout.first_row + 20)
    return all(row[layout.columns["score"]].strip() in ("", "1", "1.0") for row in rows if len(row) == layout.length)


def parse(path: str) -> Document:
    text = read_text(path, MAX_DOCUMENT_MIB)
    if not (layout := _layout(text[: 1 << 16])):
        raise UserError(f"{path}: has no headings such as filename, class, xmin, ymin, xmax and ymax.")
    if "class" not in layout.columns and layout.length > len(layout.columns):
        raise UserError(f"{path}: no column is headed 'class'. Rename the one that holds the classes, or add one.")
    images: dict[tuple[str, str], list[Row]] = defaultdict(list)
    reader = csv.reader(_lines(text), delimiter=layout.delimiter)
    try:
        for row in islice(reader, layout.first_row, None):
            where = f"{path}, line {reader.line_num}"
            if any(cell.strip() for cell in row[layout.length :]):
                raise UserError(f"{where}: has more cells than the first row. Put quotes round any that holds a comma.")
            cells = {key: row[index].strip() if index < len(row) else "" for key, index in layout.columns.items()}
            if layout.delimiter != ",":  # Spreadsheets that part cells so write decimal commas.
                cells |= {key: cells[key].replace(",", ".") for key in layout.box}
            if cells["image"]:
                images[cells["image"], cells.get("split", "")].append((where, cells))
            elif any(cells.values()):
                raise UserError(f"{where}: names no image. Fill in the cell, or delete the row.")
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: not valid CSV ({error}). Export it again.") from None

    values = (cells[key] for rows in images.values() for _, cells in rows for key in layout.box)
    relative = all(re.fullmatch(r"|-?0?\.\d+|[01](\.\d*)?|[\d.]+e-\d+", value, re.IGNORECASE) for value in values)
    if relative and images and layout.box[0] == "x":
        raise UserError(f"{path}: x and y may be a corner or the centre. Name them xmin and ymin, or cx and cy.")
    fill = partial(_fill, layout.box, relative)
    return Document([Entry(rows[0][0], [name], partial(fill, rows), split) for (name, split), rows in images.items()])


def _lines(text: str) -> io.StringIO:
    return io.StringIO(text.replace("\0", ""), newline=None)


def _layout(head: str) -> Layout | None:
    for delimiter in ",;\t":
        try:
            rows = list(islice(csv.reader(_lines(head), delimiter=delimiter), TITLE_ROWS))
        except csv.Error:
            continue
        for index, row in enumerate(rows):
            headings = [re.sub("[^a-z0-9]", "", cell.lower()) for cell in row]
            known = ((key, [name for name in names.split() if name in headings]) for key, names in _HEADINGS.items())
            columns = {key: headings.index(names[0]) for key, names in known if names}
            if not columns.keys() & {"w", "x1"} and {"width", "height"} <= set(headings):  # Then they are the box's.
                own = dict(w=headings.index("width"), h=headings.index("height"))
                columns = {key: place for key, place in columns.items() if place not in own.values()} | own
            box = next((keys for keys in _BOX_COLUMNS if columns.keys() >= set(keys)), None)
            if box and "image" in columns:
                return Layout(delimiter, index + 1, len(row), columns, box)
        first = next((row for row in rows if any(row)), [])
        numbers = all(re.fullmatch(r"\s*[-\d.,]*\s*", cell) for cell in first[1:5])
        if len(first) == len(_NO_HEADINGS) and suffix(first[0].strip()) in IMAGE_SUFFIXES and numbers:
            return Layout(delimiter, 0, len(first), _NO_HEADINGS, _BOX_COLUMNS[0])
    return None


def _fill(box: tuple[str, ...], relative: bool, rows: list[Row], sample: Sample) -> None:
    """A row with no box marks an image that shows nothing."""
    sample.relative = relative
    if not relative:
        sample.size = stated_size(rows[0][1].get("width"), rows[0][1].get("height"), sample.where)
    for where, cells in rows:
        if any(cells[key] for key in box):
            x, y, a, b = (number(cells[key] or None, where, "a coordinate") for key in box)
            x, y = (x - a / 2, y - b / 2) if box[0] == "cx" else (x, y)
            corners = [x, y, a, b] if box[2] == "x1" else [x, y, x + a, y + b]
            crowd = cells.get("crowd", "").lower() in ("1", "1.0", "true", "yes")
            sample.boxes.append(Box(where, class_name(cells.get("class", ONLY_CLASS), where), corners, crowd))
