"""The border between Detectron2's lists of dicts and the padded tensors inside a detector."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from detectron2.modeling import Backbone
from detectron2.structures import Instances
from torch import Tensor, nn

from ...utils.errors import UserError
from ..anchors import SIZE_DIVISIBILITY
from ..dense.criterion import divide_terms
from ..dense.stage import DenseOutput
from ..roles import pretrained_path
from ..structures import GroundTruth, LossTerm
from .rescaling import rescaled

Inputs = Sequence[dict[str, Any]]

PIXEL_KEYS = ("pixel_mean", "pixel_std")
INPUT_KEYS = ("input_format", *PIXEL_KEYS)
DEFAULT_INPUT_FORMAT = "RGB"
IMAGENET_PIXELS = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]  # the mean and deviation of R, G and B


class Batch(NamedTuple):
    images: Tensor  # (N, 3, H, W) in channels-last layout, not yet normalised, each in the top left corner
    image_sizes: Tensor  # (N, 2) heights and widths
    gt: GroundTruth | None = None


def padded_size(height: int, width: int, multiple: int = SIZE_DIVISIBILITY) -> tuple[int, int]:
    return height + -height % multiple, width + -width % multiple


def group_by_padded_size(
    sizes: Sequence[tuple[int, int]], multiple: int = SIZE_DIVISIBILITY
) -> dict[tuple[int, int], list[int]]:
    """For each padded size, the positions of the image sizes that are padded to it."""
    groups = defaultdict(list)
    for position, size in enumerate(sizes):
        groups[padded_size(*size, multiple)].append(position)
    return groups


class DetectorBase(nn.Module):
    """A Detectron2 meta-architecture around ``dense``, the part of a model that has fixed shapes.

    Besides Detectron2's keys, an input may have "crowd_boxes" ``(C, 4)``, inside which background gets no loss.

    Args:
        backbone: images are padded to a multiple of its ``size_divisibility``, and of 32.
        pixel_mean, pixel_std: per input channel, of values from 0 to 255. None takes those of the weights that
            training starts from, or else the ``pixel_statistics`` that the backbone declares, or else ImageNet's.
        input_format: the channel order of the images that the model is given, "RGB" or "BGR".
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        *,
        backbone: Backbone,
        pixel_mean: Sequence[float] | None = None,
        pixel_std: Sequence[float] | None = None,
        input_format: str = DEFAULT_INPUT_FORMAT,
    ) -> None:
        super().__init__()
        if input_format not in ("RGB", "BGR"):
            raise ValueError(f"input_format must be 'RGB' or 'BGR', not {input_format!r}")
        self.backbone, self.input_format = backbone, input_format
        multiples = [getattr(module, "size_divisibility", 0) or 1 for module in pretrained_path(self).values()]
        self.size_divisibility = math.lcm(SIZE_DIVISIBILITY, *multiples)
        mean, std = default_pixel_statistics(self, input_format)
        for name, given, default in ("pixel_mean", pixel_mean, mean), ("pixel_std", pixel_std, std):
            values = torch.tensor(list(default if given is None else given), dtype=torch.float32)
            self.register_buffer(name, values.view(3, 1, 1), persistent=False)
        self.statistics: dict[str, Tensor] = {}  # of the last training step, left on the device
        self.runner: Callable[[Batch], DenseOutput] | None = None  # a faster way to run ``dense``, set by the engine

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def dense(self, batch: Batch) -> DenseOutput:
        raise NotImplementedError

    def postprocess(self, output: DenseOutput, inputs: Inputs) -> tuple[list[Instances], dict[str, LossTerm]]:
        """What follows ``dense``: each image's results at the size it was given, and any further losses."""
        raise NotImplementedError

    def loss_terms(self, inputs: Inputs) -> dict[str, LossTerm]:
        output = (self.runner or self.dense)(self.collate(inputs))
        return output.terms | self.postprocess(output, inputs)[1]

    def forward(
        self, inputs: Inputs, guidance: bool = False, divisors: dict[str, Tensor] | None = None
    ) -> dict[str, Tensor] | list[dict[str, Any]]:
        """Losses when training. Otherwise a dict per image, with a guided model's "guidance" if asked for.

        Args:
            divisors: those of the whole batch's ``loss_terms``, where the inputs are only a part of it.
        """
        if self.training:
            terms = self.loss_terms(inputs)
            if divisors is not None:
                terms = {name: term._replace(divisor=divisors[name]) for name, term in terms.items()}
            losses, self.statistics = split_statistics(divide_terms(terms))
            return losses

        # GroupNorm and the borders of convolutions see padding, so only equal padded sizes may share a batch.
        results: dict[int, dict[str, Any]] = {}
        for positions in group_by_padded_size(image_sizes(inputs), self.size_divisibility).values():
            results.update(zip(positions, self._infer([inputs[i] for i in positions], guidance), strict=True))
        return [results[position] for position in range(len(inputs))]

    def collate(self, inputs: Inputs) -> Batch:
        sizes = image_sizes(inputs)
        padded = padded_size(max(size[0] for size in sizes), max(size[1] for size in sizes), self.size_divisibility)
        dtype = torch.uint8 if all(item["image"].dtype == torch.uint8 for item in inputs) else self.pixel_mean.dtype
        images = torch.zeros(len(inputs), *padded, 3, dtype=dtype, device=self.device).permute(0, 3, 1, 2)
        for image, item, (height, width) in zip(images, inputs, sizes, strict=True):
            image[:, :height, :width].copy_(item["image"], non_blocking=True)
        gt = None
        if self.training:
            gt = GroundTruth.pad([item["instances"] for item in inputs], [item.get("crowd_boxes") for item in inputs])
            gt = GroundTruth(*(field.to(self.device, non_blocking=True) for field in gt))
        return Batch(images, torch.tensor(sizes).to(self.device, non_blocking=True), gt)

    def features(self, batch: Batch) -> dict[str, Tensor]:
        """The backbone's maps. Padding is zero after normalisation, as in Detectron2."""
        height, width = batch.images.shape[2:]
        heights, widths = batch.image_sizes[:, :, None, None].unbind(1)
        in_rows = torch.arange(height, device=self.device)[:, None] < heights  # (N, H, 1)
        in_columns = torch.arange(width, device=self.device)[:, None] < widths  # (N, W, 1)
        # As rows of 3 W values: a CPU is several times slower on single pixels, or with new tensors.
        rows = batch.images.permute(0, 2, 3, 1).flatten(2).to(self.pixel_mean.dtype, copy=True)
        rows -= self.pixel_mean.flatten().repeat(width)
        rows *= (in_columns / self.pixel_std.flatten()).flatten(1)[:, None]
        rows *= in_rows.to(rows.dtype)
        return self.maps_of(rows.unflatten(2, (width, 3)).permute(0, 3, 1, 2))

    def maps_of(self, images: Tensor) -> dict[str, Tensor]:
        """All that is computed from the normalised images themselves."""
        return self.backbone(images)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Also under Detectron2's trainers, weights say what input they were trained on."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            pixels = {key: getattr(self, key).flatten().clone() for key in PIXEL_KEYS}
            destination._metadata[prefix[:-1]].update(pixels, input_format=self.input_format)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: dict, *others: Any) -> None:
        if (trained_on := metadata.get("input_format") or self.input_format) != self.input_format:
            raise UserError(f"The weights were trained on {trained_on}, and the model takes {self.input_format}.")
        for key in PIXEL_KEYS:
            if metadata.get(key) is not None:
                getattr(self, key).copy_(torch.as_tensor(metadata[key]).view(3, 1, 1))
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)

    def _infer(self, inputs: Inputs, guidance: bool) -> list[dict[str, Any]]:
        output = (self.runner or self.dense)(self.collate(inputs))
        found, sizes = self.postprocess(output, inputs)[0], image_sizes(inputs)
        originals = [
            (item.get("height", height), item.get("width", width))
            for item, (height, width) in zip(inputs, sizes, strict=True)
        ]
        key = "instances" if found[0].has("pred_boxes") else "proposals"
        results: list[dict[str, Any]] = [{key: instances} for instances in rescaled(found, originals)]
        if guidance and output.guidance is not None:
            for image, result in enumerate(results):
                result["guidance"] = output.guidance.of_image(image, sizes[image], originals[image])
        return results


def default_pixel_statistics(model: nn.Module, input_format: str) -> tuple[list[float], list[float]]:
    """The mean and deviation that the model's backbone declares, or else ImageNet's, in this channel order."""
    mean, std = IMAGENET_PIXELS
    for module in pretrained_path(model).values():
        mean, std = getattr(module, "pixel_statistics", (mean, std))
    order = 1 if input_format == "RGB" else -1
    return list(mean[::order]), list(std[::order])


def image_sizes(inputs: Inputs) -> list[tuple[int, int]]:
    return [tuple(item["image"].shape[1:]) for item in inputs]


def split_statistics(values: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The losses, and everything else."""
    losses = {name: value for name, value in values.items() if name.startswith("loss")}
    return losses, {name: value for name, value in values.items() if name not in losses}
