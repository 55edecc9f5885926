"""Boxes and guided anchors drawn over a photo. Every picture is an RGB uint8 array.

``predict`` with an ONNX file draws without PyTorch, and imports Matplotlib only if it draws.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, BinaryIO

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..utils.colours import Colour, class_colour
from ..utils.text import printable
from .detections import Detections

if TYPE_CHECKING:
    from detectron2.structures import Boxes, Instances

    from ..modeling.dense.guidance import LevelGuidance

SMALLEST_PICTURE = 640  # the longer side: a smaller photo is enlarged, so that its labels can be read
PANEL = 480  # the longer side of each photo in a picture that holds several
MAX_LABELS = 100  # more would hide the photo
MAX_JPEG_SIDE = 65_500
WHITE = (1.0, 1.0, 1.0)


def drawable_text(name: str, limit: int = 32) -> str:
    """``name`` within ``limit`` characters. Those that the font lacks become code points."""
    from matplotlib.font_manager import get_font

    font = get_font(_font_file())
    text = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in printable(name))
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def plot_text(name: str, limit: int = 32) -> str:
    """``drawable_text``, such that Matplotlib shows it literally."""
    return drawable_text(name, limit).replace("$", r"\$")


def labels_of(instances: "Instances", classes: Sequence[str]) -> list[str]:
    """The class of each labelled object, or the class and score of each detection."""
    if instances.has("gt_classes"):
        return [classes[index] for index in instances.gt_classes.tolist()]
    return _scored_labels(Detections.of({"instances": instances}), classes)


def _scored_labels(found: Detections, classes: Sequence[str]) -> list[str]:
    pairs = zip(found.classes.tolist(), found.scores.tolist(), strict=True)
    return [f"{classes[index]} {score:.0%}" for index, score in pairs]


def save_jpeg(picture: np.ndarray, file: BinaryIO) -> None:
    if max(picture.shape) > MAX_JPEG_SIDE:
        raise ValueError(f"a JPEG's sides have at most {MAX_JPEG_SIDE:,} pixels")
    Image.fromarray(picture).save(file, "JPEG", quality=92)


class Canvas:
    """A copy of a photo to draw on. Lines and text follow its size, and each costs only the pixels that it covers."""

    def __init__(self, image_rgb: np.ndarray, longer_side: int) -> None:
        self.zoom = longer_side / max(image_rgb.shape[:2])
        size = [max(1, round(side * self.zoom)) for side in image_rgb.shape[1::-1]]
        self.pixels = cv2.resize(image_rgb, size, interpolation=cv2.INTER_AREA if self.zoom < 1 else cv2.INTER_LINEAR)
        self.line_width, self.font_size = max(2, round(longer_side / 400)), max(11, round(longer_side / 70))

    def add_boxes(self, boxes: "Boxes | np.ndarray", colours: Sequence[Colour], labels: Sequence[str] = ()) -> None:
        """Draws boxes that are in the photo's pixels. Labels stay inside the picture, and the first lies on top."""
        corners = np.rint(np.asarray(getattr(boxes, "tensor", boxes)) * self.zoom).astype(int).tolist()
        for (x0, y0, x1, y1), colour in zip(corners, colours, strict=True):
            width = self._fitted(self.line_width, x1 - x0, y1 - y0, share=12, least=2)
            cv2.rectangle(self.pixels, (x0, y0), (x1, y1), _as_bytes(colour), width)
        labelled = list(zip(corners, colours, labels[:MAX_LABELS], strict=False))
        for (x0, y0, x1, y1), colour, label in reversed(labelled):
            size = self._fitted(self.font_size, x1 - x0, y1 - y0, share=3, least=11)
            self._paste_above(_label(label, size, _as_bytes(colour)), x0, y0)

    def add_mask(self, mask: np.ndarray, colour: Colour, opacity: float = 0.35) -> None:
        """Tints where a boolean mask of the whole photo, at any size, is set."""
        cover = mask.view(np.uint8)
        if cover.shape != self.pixels.shape[:2]:
            cover = cv2.resize(cover, self.pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT).view(np.uint8)
        x, y, width, height = cv2.boundingRect(cover)
        if width:
            region = np.s_[y : y + height, x : x + width]
            tint = np.column_stack([np.eye(3) * (1 - opacity), np.multiply(_as_bytes(colour), opacity)])
            np.copyto(self.pixels[region], cv2.transform(self.pixels[region], tint), where=cover[region][..., None] > 0)

    def add_cells(self, rgba: np.ndarray, stride: float) -> None:
        """Lays a grid of colours from 0 to 1 over the photo. Its last cells may overhang."""
        height, width = self.pixels.shape[:2]
        rows = (np.arange(height) / (stride * self.zoom)).astype(int).clip(max=rgba.shape[0] - 1)
        columns = (np.arange(width) / (stride * self.zoom)).astype(int).clip(max=rgba.shape[1] - 1)
        layer = rgba[np.ix_(rows, columns)]
        opacity = layer[..., 3:]
        self.pixels[:] = (self.pixels * (1 - opacity) + 255 * layer[..., :3] * opacity).round()

    def picture(self) -> np.ndarray:
        return self.pixels

    @staticmethod
    def _fitted(size: int, width: int, height: int, share: int, least: int) -> int:
        """A line or a label that suits a large photo would bury a small object in it."""
        return min(size, max(least, max(width, height) // share))

    def _paste_above(self, patch: np.ndarray, x: int, y: int) -> None:
        height, width = self.pixels.shape[:2]
        patch = patch[:height, :width]
        left = min(max(x, 0), width - patch.shape[1])
        top = min(max(y - len(patch), 0), height - len(patch))
        self.pixels[top : top + len(patch), left : left + patch.shape[1]] = patch


@cache
def _font_file() -> str:
    from matplotlib.font_manager import FontProperties, findfont

    return findfont(FontProperties(family=["sans-serif"]))


@lru_cache(maxsize=256)
def _label(text: str, size: int, colour: tuple[int, ...]) -> np.ndarray:
    """Black or white text, whichever stands out more, on a patch of the colour."""
    font, text = ImageFont.truetype(str(_font_file()), size), drawable_text(text, 37)
    margin, is_light = size // 5, np.dot(colour, (0.3, 0.59, 0.11)) > 125
    patch = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, sum(font.getmetrics())), colour)
    ImageDraw.Draw(patch).text((margin, 0), text, "black" if is_light else "white", font)
    return np.asarray(patch)


def _as_bytes(colour: Colour) -> tuple[int, ...]:
    return tuple(round(255 * value) for value in colour[:3])


def tile(pictures: Sequence[np.ndarray], captions: Sequence[str], columns: int) -> np.ndarray:
    """A grid of pictures on white, each under its caption."""
    from detectron2.utils.visualizer import VisImage

    bar, gap = 26, 6
    width = max(PANEL, *(picture.shape[1] for picture in pictures)) + gap
    rows = [pictures[start : start + columns] for start in range(0, len(pictures), columns)]
    tops = np.cumsum([0, *(bar + max(map(len, row)) + gap for row in rows)])
    places = [(tops[i // columns] + bar, gap + i % columns * width) for i in range(len(pictures))]
    pixels = np.full((tops[-1], gap + len(rows[0]) * width, 3), 255, np.uint8)
    for picture, (y, x) in zip(pictures, places, strict=True):
        pixels[y : y + picture.shape[0], x : x + picture.shape[1]] = picture
    sheet = VisImage(pixels)
    for caption, (y, x) in zip(captions, places, strict=True):
        sheet.ax.text(x, y - 7, caption, size=10)
    return sheet.get_image()


def draw_detections(
    image_rgb: np.ndarray, instances: "Instances | Detections", classes: Sequence[str], *, max_proposals: int = 30
) -> np.ndarray:
    """Detections with class, score and any masks, or the best ``max_proposals`` proposals, from red up to yellow."""
    found = instances
    if not isinstance(found, Detections):
        found = Detections.of({"proposals" if found.has("proposal_boxes") else "instances": found})
    canvas = Canvas(image_rgb, max(SMALLEST_PICTURE, *image_rgb.shape[:2]))
    order = np.argsort(-found.scores, kind="stable")
    if found.are_proposals:
        best = order[:max_proposals]
        canvas.add_boxes(found.boxes[best[::-1]], [(1.0, green, 0.0) for green in np.linspace(0, 1, len(best))])
        return canvas.picture()

    colours = [class_colour(index) for index in found.classes.tolist()]
    if (masks := found.masks) is not None:
        for mask, colour in zip(masks, colours, strict=True):
            canvas.add_mask(np.ascontiguousarray(mask), colour)
    labels = _scored_labels(found, classes)
    canvas.add_boxes(found.boxes[order], [colours[i] for i in order], [labels[i] for i in order])
    return canvas.picture()


def draw_guidance(image_rgb: np.ndarray, guidance: Sequence["LevelGuidance"], *, max_anchors: int = 12) -> np.ndarray:
    """A panel per pyramid level: the location map over the photo, and the anchors at its strongest kept peaks."""
    import matplotlib
    from torch.nn.functional import max_pool2d

    panels, captions = [], []
    for level in guidance:
        location, kept = level.location.detach().float().cpu(), level.kept.cpu()
        canvas = Canvas(image_rgb, PANEL)
        canvas.pixels = canvas.pixels // 3 * 2
        heat = matplotlib.colormaps["plasma"](location.numpy())
        heat[..., 3] = (kept * (0.3 + 0.6 * location)).numpy()
        canvas.add_cells(heat, level.stride)

        # Neighbouring cells have nearly the same anchor, so only local maxima are shown.
        peaks = kept & (location == max_pool2d(location[None], 3, stride=1, padding=1)[0])
        strongest = location[peaks].argsort(descending=True)[:max_anchors]
        anchors = level.anchors.detach().cpu()[peaks][strongest]
        canvas.add_boxes(anchors.numpy(), [WHITE] * len(anchors))
        panels.append(canvas.picture())
        captions.append(f"Stride {level.stride:.3g} px: {int(kept.sum())} of {kept.numel()} cells kept")
    return tile(panels, captions, columns=3)
