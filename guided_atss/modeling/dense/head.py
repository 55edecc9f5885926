"""The convolutional head of every dense detector and proposal network here."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.pyramid import flatten_levels, level_shapes, split_levels
from ...utils.errors import UserError
from ..anchors import AnchorGenerator
from ..deformable import DeformConv2d
from ..layers import GroupNormReLU, Tower
from ..structures import Predictions
from .adaption import Adaption, hidden_std
from .guidance import Guidance


class Towers(NamedTuple):
    """L maps ``(N, C, H, W)`` for classes and L for boxes; one list twice where the tower is shared."""

    cls: list[Tensor]
    box: list[Tensor]


class DenseHead(nn.Module):
    """Towers shared by all levels, optional feature adaption, then one convolution per output.

    Args:
        anchor_generator: read for the number of levels and of anchors per cell.
        depth: 3x3 convolutions in a tower.
        norm_groups: of GroupNorm in the towers; None for no norm.
        deformable: the last convolution of a tower is deformable.
        shared_tower: classes and boxes use one tower, as in an RPN.
        kernel_size: of the output convolutions, 1 or 3.
        centerness: also predict centerness, from the box tower.
        level_scales: multiply the deltas by a learned number per level.
        prior: the class probability at the start of training.
        box_bias: the deltas at the start of training.
        adaption: fits a tower's features to the guided anchors before the outputs. Each tower gets its own copy.
    """

    output_layers = ("cls_score", "bbox_pred", "centerness")
    class_layers = ("cls_score",)
    box_layers = ("bbox_pred",)

    def __init__(
        self,
        *,
        anchor_generator: AnchorGenerator,
        num_classes: int,
        channels: int = 256,
        depth: int = 4,
        norm_groups: int | None = None,
        deformable: bool = False,
        shared_tower: bool = False,
        kernel_size: int = 3,
        centerness: bool = False,
        level_scales: bool = False,
        prior: float = 0.01,
        box_bias: float = 0.0,
        adaption: Adaption | None = None,
    ) -> None:
        super().__init__()
        if kernel_size not in (1, 3):
            raise ValueError(f"kernel_size must be 1 or 3, not {kernel_size!r}")
        self.num_classes, self.kernel_size, self.per_cell = num_classes, kernel_size, anchor_generator.per_cell
        self.cls_tower = _tower(channels, depth, norm_groups, deformable)
        self.box_tower = None if shared_tower else _tower(channels, depth, norm_groups, deformable)
        self.needs_shapes = adaption is not None
        self.cls_adaption = adaption
        self.box_adaption = None if shared_tower else copy.deepcopy(adaption)
        if self.box_adaption is not None:
            self.box_adaption.reset_parameters()
        self.cls_score = output_conv(channels, self.per_cell * num_classes, kernel_size, logit(prior))
        self.bbox_pred = output_conv(channels, self.per_cell * 4, kernel_size, box_bias)
        self.centerness = output_conv(channels, self.per_cell, kernel_size) if centerness else None
        self.scales = nn.Parameter(torch.ones(len(anchor_generator.strides))) if level_scales else None

    def towers(self, features: Sequence[Tensor]) -> Towers:
        cls = [self.cls_tower(level) for level in features]
        return Towers(cls, cls if self.box_tower is None else [self.box_tower(level) for level in features])

    def forward(
        self,
        towers: Towers,
        guidance: Guidance | None = None,
        needed: Tensor | None = None,
        boxes_needed: Tensor | None = None,
    ) -> Predictions:
        """Predictions for all R anchors. Those outside the ``(N, P)`` needed cells are meaningless, and cost less.

        ``boxes_needed`` is the same for deltas and centerness alone.
        """
        cls, box = towers
        if self.cls_adaption is not None:
            assert guidance is not None
            shapes, cells = self.cls_adaption.shapes(guidance), self._cells_read(needed, cls)
            box_cells = cells if boxes_needed is None else self._cells_read(boxes_needed, cls)
            cls = self.cls_adaption(cls, shapes, cells)
            box = cls if self.box_adaption is None else self.box_adaption(box, shapes, box_cells)
        return self._outputs(cls, box)

    def _cells_read(self, needed: Tensor | None, maps: Sequence[Tensor]) -> Tensor | None:
        """By the output convolutions at the needed cells."""
        if needed is None or self.kernel_size == 1:
            return needed
        around = split_levels(needed[..., None].float(), level_shapes(maps))
        return flatten_levels([F.max_pool2d(level, 3, 1, 1) for level in around])[..., 0] > 0

    def above(self, features: Sequence[Tensor], threshold: float) -> Predictions:
        """Of a head without adaption. A level with no class probability over the threshold skips its box tower."""
        assert self.box_tower is not None
        logits = [self.cls_score(self.cls_tower(level)) for level in features]
        box = [
            self.box_tower(level) if own.max().float().sigmoid() > threshold else level
            for level, own in zip(features, logits, strict=True)
        ]
        return self._with_boxes(logits, box)

    def at(self, towers: Towers, guidance: Guidance | None, index: Tensor) -> Predictions:
        """Predictions for the ``(N, S)`` chosen anchors, equal to those of ``forward``."""
        if self.cls_adaption is None or self.kernel_size > 1 or self.scales is not None or self.per_cell > 1:
            return self(towers, guidance).take(index)
        # 1x1 outputs read their own cell alone, so no other cell needs adapting.
        assert guidance is not None
        shapes = self.cls_adaption.shapes(guidance)
        cls = self.cls_adaption.at(towers.cls, shapes, index)
        box = cls if self.box_adaption is None else self.box_adaption.at(towers.box, shapes, index)
        return self._outputs([cls], [box])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Detectron2's checkpointer would drop a box tower with only a warning."""
        if self.box_tower is None and any(name.startswith(f"{prefix}box_tower.") for name in state_dict):
            raise UserError(
                f"The weights have {prefix}box_tower, and would give wrong boxes with a shared tower. "
                "Set the head's shared_tower to false."
            )
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _outputs(self, cls: Sequence[Tensor], box: Sequence[Tensor]) -> Predictions:
        return self._with_boxes([self.cls_score(level) for level in cls], box)

    def _with_boxes(self, logits: list[Tensor], box: Sequence[Tensor]) -> Predictions:
        def per_anchor(maps: list[Tensor]) -> Tensor:
            return flatten_levels(maps).float().unflatten(2, (self.per_cell, -1)).flatten(1, 2)

        deltas = [self.bbox_pred(level) for level in box]
        if self.scales is not None:
            scales = self.scales.unbind() if len(deltas) > 1 else [self.scales]  # ONNX cannot unbind into one
            deltas = [level.float() * scale for level, scale in zip(deltas, scales, strict=True)]
        centerness = None if self.centerness is None else per_anchor([self.centerness(level) for level in box])[..., 0]
        return Predictions(per_anchor(logits), per_anchor(deltas), centerness)


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def output_conv(in_channels: int, out_channels: int, kernel_size: int, bias: float = 0.0) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    nn.init.normal_(conv.weight, std=0.01)
    nn.init.constant_(conv.bias, bias)  # type: ignore[arg-type]
    return conv


def _tower(channels: int, depth: int, norm_groups: int | None, deformable: bool) -> nn.Sequential:
    tower = Tower()
    for layer in range(1, depth + 1):
        after = {"activation": F.relu_} if norm_groups is None else {"norm": GroupNormReLU(norm_groups, channels)}
        if deformable and layer == depth:  # as the ATSS authors have it: with a bias, and PyTorch's uniform weights
            conv = DeformConv2d(channels, channels, **after)
            nn.init.normal_(conv.offset.weight, std=0.01)
        else:
            conv = Conv2d(channels, channels, 3, padding=1, bias=norm_groups is None, **after)
            nn.init.normal_(conv.weight, std=hidden_std(channels) if norm_groups is None else 0.01)
        if conv.bias is not None:
            nn.init.zeros_(conv.bias)
        tower.append(conv)
    return tower
