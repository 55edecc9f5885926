"""From a decoded photo to a model's input. Training, scoring and predicting all come this way."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .images import ImageSource, input_size, read_image
from .pixel_rules import CONTENT

Input = dict[str, Any]  # one image, as Detectron2's models take it


@dataclass(frozen=True)
class Preprocessor:
    """Brings the shorter side to ``size``, unless the longer would pass ``max_size``."""

    size: int
    max_size: int
    input_format: str = "RGB"
    pixel_rule: str = CONTENT

    def read(self, source: ImageSource) -> np.ndarray:
        """A file's pixels as this model was trained to see them."""
        return read_image(source, self.pixel_rule)

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        return input_size(height, width, self.size, self.max_size)

    def __call__(self, rgb: np.ndarray, size: tuple[int, int] | None = None) -> Input:
        """Large photos shrink here, and small ones grow in ``to_device``, so that the fewest bytes travel."""
        height, width = rgb.shape[:2]
        size = size or self.input_size(height, width)
        pixels = np.require(rgb[:, :, ::-1] if self.input_format == "BGR" else rgb, requirements=["C", "W"])
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        if size[0] * size[1] < height * width:
            image = resize(image, size)
        return {"image": image, "height": height, "width": width, "input_size": size}


def to_device(inputs: Iterable[Input], device: torch.device) -> list[Input]:
    """Finishes the images on the device. The result suits any Detectron2 model."""
    finished = []
    for item in map(dict, inputs):
        image = item["image"].to(device, non_blocking=True)
        if "color" in item:
            image = recolor(image, *item.pop("color"))
        finished.append(item | {"image": resize(image, item.pop("input_size"))})
    return finished


def resize(image: Tensor, size: tuple[int, int]) -> Tensor:
    """Antialiased bilinear resizing of a uint8 ``(3, H, W)`` image, as Pillow does it."""
    if image.shape[1:] == tuple(size):
        return image
    if image.is_cpu:  # only here is there a kernel for bytes
        return F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
    return F.interpolate(image[None].float(), size, mode="bilinear", antialias=True)[0].round().byte()


def recolor(image: Tensor, brightness: float, contrast: float, saturation: float) -> Tensor:
    """Each factor leaves the uint8 ``(3, H, W)`` image as it is at 1."""
    colors = image.contiguous().float()
    gray = colors.mean(0)
    base = gray * (contrast * (1 - saturation)) + gray.mean() * (1 - contrast)
    return torch.add(base * brightness + 0.5, colors, alpha=brightness * contrast * saturation).clamp_(0, 255).byte()
