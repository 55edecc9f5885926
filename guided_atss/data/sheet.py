"""A contact sheet: the quickest way to see that the boxes sit on their objects."""

import os
import random
from itertools import zip_longest
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from ..utils.colours import class_colour
from ..utils.errors import UserError
from ..utils.files import staging
from ..utils.outputs import sealed
from ..utils.text import printable
from .dataset import Dataset
from .images import read_image
from .problems import Kind

TILE, CAPTION, GAP, COLUMNS = 384, 18, 6, 4
TINY, LEGIBLE = 12, 36  # pixels on the sheet, along an object's longer side


def contact_sheet(dataset: Dataset, path: str | Path, count: int = 16) -> None:
    """Draws a seeded sample of every split with its labels, led by a few photos whose EXIF rotation is in doubt."""
    generator = random.Random(0)
    samples = [
        [(name, record) for record in generator.sample(records, min(count, len(records)))]
        for name, records in dataset.splits.items()
    ]
    rotated = {problem.image for problem in dataset.problems if problem.kind is Kind.EXIF}
    doubtful = [(name, r) for name, records in dataset.splits.items() for r in records if r["file_name"] in rotated]
    picks = [*doubtful[:COLUMNS], *(pick for row in zip_longest(*samples) for pick in row if pick)]
    picks = list({record["file_name"]: (name, record) for name, record in picks}.values())[:count]

    tiles = [_tile(record, name, dataset.classes) for name, record in picks]
    width, height = TILE + GAP, max((tile.height for tile in tiles), default=0) + GAP
    sheet = Image.new(
        "RGB", (min(COLUMNS, len(tiles)) * width + GAP, -(-len(tiles) // COLUMNS) * height + GAP), "white"
    )
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (GAP + index % COLUMNS * width, GAP + index // COLUMNS * height))
    try:
        with staging(Path(path)) as partial:
            sheet.save(partial)
            partial.write_bytes(sealed(partial.read_bytes()))  # decoders stop at the end of the picture
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot be written ({error}). Choose a .jpg or .png in a writable folder.") from None


def shown_part(record: dict) -> list[int]:
    """Left, top, width and height: the whole photo, or a part round one object if most would be too small to judge."""
    photo = np.array([record["width"], record["height"]])
    boxes = np.reshape([annotation["bbox"] for annotation in record["annotations"]], (-1, 2, 2))
    usual = np.median(np.ptp(boxes, axis=1).max(1)) if len(boxes) else np.inf
    if usual * TILE / photo.max() >= TINY:
        return [0, 0, *photo.tolist()]
    sides = np.minimum(np.array([1, 0.75]) * max(TILE, usual * TILE / LEGIBLE), photo).astype(int)
    corner = (boxes[len(boxes) // 2].mean(0) - sides / 2).clip(0, photo - sides).astype(int)
    return [*corner.tolist(), *sides.tolist()]


def _tile(record: dict, split: str, classes: list[str]) -> Image.Image:
    caption = f"{split}: {os.path.basename(record['file_name'])}"
    left, top, width, height = shown_part(record)
    if (width, height) != (record["width"], record["height"]):
        caption += f", from ({left}, {top})"
    scale = TILE / max(width, height)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    try:
        picture = Image.fromarray(read_image(record["file_name"])[top : top + height, left : left + width]).resize(size)
    except UserError:
        picture, caption = Image.new("RGB", size, "gray"), f"UNREADABLE {caption}"
    draw = ImageDraw.Draw(picture)
    for annotation in record["annotations"]:
        x0, y0, x1, y1 = (np.subtract(annotation["bbox"], (left, top, left, top)) * scale).tolist()
        if min(x1, y1) < 0:
            continue
        index = annotation["category_id"]
        colour = tuple(round(255 * value) for value in class_colour(index))
        label = printable(classes[index])[:40] + (" (ignored)" if annotation["iscrowd"] else "")
        corner = x0 + 1, max(0, y0 - 12)
        draw.rectangle((x0, y0, x1, y1), outline=colour, width=2)
        draw.rectangle(draw.textbbox(corner, label, font_size=11), fill=colour)
        draw.text(corner, label, fill="black", font_size=11)
    tile = ImageOps.expand(picture, (0, CAPTION, TILE - size[0], 0), "white")
    ImageDraw.Draw(tile).text((0, 1), printable(caption), fill="black", font_size=13)
    return tile
