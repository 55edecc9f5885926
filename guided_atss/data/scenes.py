"""Generated scenes for the demo and the tests: three kinds of figure, of widely varying size and shape."""

import colorsys
import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

CLASSES = ("ellipse", "rectangle", "triangle")
Box = tuple[int, int, int, int]


def write_scenes(folder: Path, counts: dict[str, int], size: tuple[int, int] = (256, 192), seed: int = 0) -> None:
    """A COCO data set with ``counts`` images of this width and height per split. Figures come with polygons."""
    (folder / "annotations").mkdir(parents=True, exist_ok=True)
    for split, count in counts.items():
        (folder / split).mkdir(exist_ok=True)
        rng = random.Random(f"{seed} {split}")
        images, annotations = [], []
        for image_id in range(1, count + 1):
            image, figures = _scene(rng, *size)
            image.save(folder / split / f"{image_id:04}.jpg", quality=92)
            images.append(dict(id=image_id, file_name=f"{image_id:04}.jpg", width=size[0], height=size[1]))
            annotations += [figure | dict(image_id=image_id) for figure in figures]
        content = dict(
            images=images,
            annotations=[figure | dict(id=number) for number, figure in enumerate(annotations, 1)],
            categories=[dict(id=number, name=name) for number, name in enumerate(CLASSES, 1)],
        )
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))


def _scene(rng: random.Random, width: int, height: int) -> tuple[Image.Image, list[dict]]:
    backdrop = bytes(rng.randrange(20, 110) for _ in range(8 * 6 * 3))
    image = Image.frombytes("RGB", (8, 6), backdrop).resize((width, height), Image.Resampling.BICUBIC)
    draw, figures = ImageDraw.Draw(image), []
    for x, y, w, h in _places(rng, width, height):
        kind = rng.randrange(len(CLASSES))
        outline = [(x + u * (w - 1), y + v * (h - 1)) for u, v in _outline(CLASSES[kind], rng)]
        color = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.3, 0.9), rng.uniform(0.75, 1))
        draw.polygon(outline, tuple(round(255 * channel) for channel in color))
        polygon = [round(value + 0.5, 1) for point in outline for value in point]
        figures.append(dict(category_id=kind + 1, bbox=[x, y, w, h], area=w * h, iscrowd=0, segmentation=[polygon]))
    return image, figures


def _places(rng: random.Random, width: int, height: int) -> list[Box]:
    """Boxes that do not touch: sides from 12 pixels to most of the image, and up to four times as long as wide."""
    places: list[Box] = []
    for _ in range(rng.randint(3, 14)):
        side = math.exp(rng.uniform(math.log(16), math.log(0.7 * min(width, height))))
        stretch = 2 ** rng.uniform(-1, 1)
        w, h = min(width, max(12, round(side * stretch))), min(height, max(12, round(side / stretch)))
        x, y = rng.randint(0, width - w), rng.randint(0, height - h)
        if all(x > ox + ow or ox > x + w or y > oy + oh or oy > y + h for ox, oy, ow, oh in places):
            places.append((x, y, w, h))
    return places


def _outline(kind: str, rng: random.Random) -> list[tuple[float, float]]:
    """Corners that touch all four sides of the unit square."""
    if kind == "ellipse":
        return [
            (0.5 + math.cos(step * math.pi / 16) / 2, 0.5 + math.sin(step * math.pi / 16) / 2) for step in range(32)
        ]
    if kind == "rectangle":
        return [(0, 0), (1, 0), (1, 1), (0, 1)]
    base = rng.randrange(2)
    return [(0, base), (1, base), (rng.uniform(0.3, 0.7), 1 - base)]
