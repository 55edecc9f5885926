"""Boxes and guided anchors drawn over a photo. Every picture is an RGB uint8 array."""

from collections.abc import Sequence

import cv2
import matplotlib
import numpy as np
from detectron2.data import Metadata
from detectron2.structures import Boxes, Instances
from detectron2.utils.visualizer import VisImage, Visualizer
from matplotlib.font_manager import FontProperties, findfont, get_font
from torch.nn.functional import max_pool2d

from ..modeling.dense.guidance import LevelGuidance
from ..utils.colours import Colour, class_colour
from ..utils.text import printable

SMALLEST_PICTURE = 640  # the longer side: a smaller photo is enlarged, so that its labels can be read
PANEL = 480  # the longer side of each photo in a picture that holds several
MAX_LABELS = 100  # more would hide the photo
WHITE = (1.0, 1.0, 1.0)


def plot_text(name: str, limit: int = 32) -> str:
    """``name`` such that Matplotlib shows it literally. Characters that its font lacks become code points."""
    font = get_font(findfont(FontProperties(family=["sans-serif"])))
    text = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in printable(name))
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"
    return text.replace("$", r"\$")


def labels_of(instances: Instances, classes: Sequence[str]) -> list[str]:
    """The class of each labelled object, or the class and score of each detection."""
    if instances.has("gt_classes"):
        return [plot_text(classes[index]) for index in instances.gt_classes.tolist()]
    found = zip(instances.pred_classes.tolist(), instances.scores.tolist(), strict=True)
    return [f"{plot_text(classes[index])} {score:.0%}" for index, score in found]


class Canvas(Visualizer):
    """A Visualizer whose lines and text follow the size of the picture that it makes, whatever the photo's."""

    def __init__(self, image_rgb: np.ndarray, longer_side: int) -> None:
        self.zoom = longer_side / max(image_rgb.shape[:2])
        size = [max(1, round(side * self.zoom)) for side in image_rgb.shape[1::-1]]
        resized = cv2.resize(image_rgb, size, interpolation=cv2.INTER_AREA if self.zoom < 1 else cv2.INTER_LINEAR)
        super().__init__(resized, Metadata())
        self._default_font_size = max(7.5, longer_side / 90)

    def add_boxes(self, boxes: Boxes, colours: Sequence[Colour], labels: Sequence[str] = ()) -> None:
        """Draws boxes that are in the photo's pixels. Labels stay inside the picture, and the first lies on top."""
        corners = (boxes.tensor * self.zoom).tolist()
        for box, colour in zip(corners, colours, strict=True):
            self.draw_box(box, alpha=0.9, edge_color=colour)
        labels = labels[:MAX_LABELS]
        line = self._default_font_size * 1.6
        for (x0, y0, *_), colour, label in reversed(list(zip(corners, colours, labels, strict=False))):
            fits = x0 + len(label) * line * 0.55 < self.output.width
            x, side = (max(x0, 0), "left") if fits else (self.output.width, "right")
            pale = np.add(colour, WHITE) / 2  # the text's background is black
            self.draw_text(label, (x, max(y0 - line, 0)), color=pale, horizontal_alignment=side)

    def picture(self) -> np.ndarray:
        return self.output.get_image()


def tile(pictures: Sequence[np.ndarray], captions: Sequence[str], columns: int) -> np.ndarray:
    """A grid of pictures on white, each under its caption."""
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
    image_rgb: np.ndarray, instances: Instances, classes: Sequence[str], *, max_proposals: int = 30
) -> np.ndarray:
    """Detections with class, score and any masks, or the best ``max_proposals`` proposals, from red up to yellow."""
    canvas = Canvas(image_rgb, max(SMALLEST_PICTURE, *image_rgb.shape[:2]))
    instances = instances.to("cpu")
    if instances.has("proposal_boxes"):
        best = instances.objectness_logits.argsort(descending=True)[:max_proposals]
        shades = matplotlib.colormaps["autumn"](np.linspace(0, 1, len(best)))
        canvas.add_boxes(instances.proposal_boxes[best.flip(0)], shades.tolist())
        return canvas.picture()

    instances = instances[instances.scores.argsort(descending=True)]
    colours = [class_colour(index) for index in instances.pred_classes.tolist()]
    if instances.has("pred_masks"):
        size = canvas.output.width, canvas.output.height
        masks = [cv2.resize(mask, size) for mask in instances.pred_masks.byte().numpy()]
        canvas.overlay_instances(masks=masks, assigned_colors=colours, alpha=0.35)
    canvas.add_boxes(instances.pred_boxes, colours, labels_of(instances, classes))
    return canvas.picture()


def draw_guidance(image_rgb: np.ndarray, guidance: Sequence[LevelGuidance], *, max_anchors: int = 12) -> np.ndarray:
    """A panel per pyramid level: the location map over the photo, and the anchors at its strongest kept peaks."""
    panels, captions = [], []
    for level in guidance:
        location, kept = level.location.detach().float().cpu(), level.kept.cpu()
        canvas = Canvas(image_rgb // 3 * 2, PANEL)
        heat = matplotlib.colormaps["plasma"](location.numpy())
        heat[..., 3] = (kept * (0.3 + 0.6 * location)).numpy()
        height, width = (cells * level.stride * canvas.zoom for cells in location.shape)
        axes = canvas.output.ax
        axes.set_autoscale_on(False)  # the last cells overhang the photo
        axes.imshow(heat, extent=(0, width, height, 0), interpolation="nearest")

        # Neighbouring cells have nearly the same anchor, so only local maxima are shown.
        peaks = kept & (location == max_pool2d(location[None], 3, stride=1, padding=1)[0])
        strongest = location[peaks].argsort(descending=True)[:max_anchors]
        anchors = level.anchors.detach().cpu()[peaks][strongest]
        canvas.add_boxes(Boxes(anchors), [WHITE] * len(anchors))
        panels.append(canvas.picture())
        captions.append(f"Stride {level.stride:.3g} px: {int(kept.sum())} of {kept.numel()} cells kept")
    return tile(panels, captions, columns=3)
