"""Detectron2's FPN, set up as the two papers' reference models have it."""

from collections.abc import Sequence

import torch
from detectron2.modeling import FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from torch import Tensor, nn
from torch.nn import functional as F


class LinearP6P7(LastLevelP6P7):
    """Without the ReLU between the two convolutions, like MMDetection's."""

    def forward(self, x: Tensor) -> list[Tensor]:
        p6 = self.p6(x)
        return [p6, self.p7(p6)]


class FeaturePyramid(FPN):
    """Detectron2's FPN, with its extra levels sized from the backbone.

    Args:
        extra_from: P6 and P7 are convolved from this feature, "p5" or the backbone's last. None pools P6 from P5.
        relu_before_p7: as RetinaNet's paper and Detectron2 have it.
        lateral_norm_groups: of a GroupNorm after each lateral convolution. Without one, a backbone's map whose values
            are far smaller than the next one's is lost in their sum.
    """

    pretrained_part = "bottom_up"

    def __init__(
        self,
        *,
        bottom_up: Backbone,
        in_features: Sequence[str],
        out_channels: int = 256,
        extra_from: str | None = "p5",
        relu_before_p7: bool = False,
        lateral_norm_groups: int | None = None,
    ) -> None:
        if missing := [name for name in in_features if name not in bottom_up.output_shape()]:
            raise ValueError(f"in_features names {missing}, and bottom_up gives {list(bottom_up.output_shape())}")
        top_block = LastLevelMaxPool()
        if extra_from is not None:
            in_channels = out_channels if extra_from == "p5" else bottom_up.output_shape()[extra_from].channels
            top_block = (LastLevelP6P7 if relu_before_p7 else LinearP6P7)(in_channels, out_channels, extra_from)
        super().__init__(bottom_up, list(in_features), out_channels, top_block=top_block)
        for conv in [*self.lateral_convs, *self.output_convs, *top_block.children()]:
            nn.init.xavier_uniform_(conv.weight)
        if lateral_norm_groups is not None:
            for conv in self.lateral_convs:
                conv.norm = nn.GroupNorm(lateral_norm_groups, out_channels)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Detectron2's, but for one thing: CUDA's autocast would upsample, and so add, in float32."""
        if not x.is_cuda or self._fuse_type != "sum" or self.top_block is None:
            return super().forward(x)
        maps = self.bottom_up(x)
        sums = [conv(maps[name]) for conv, name in zip(self.lateral_convs, self.in_features[::-1], strict=True)]
        with torch.autocast("cuda", enabled=False):
            for level in range(1, len(sums)):
                sums[level] = sums[level] + F.interpolate(sums[level - 1], scale_factor=2.0)
        levels = [conv(total) for conv, total in zip(self.output_convs, sums, strict=True)][::-1]
        sources = dict(zip(self._out_features, levels, strict=False)) | maps
        return dict(zip(self._out_features, levels + self.top_block(sources[self.top_block.in_feature]), strict=True))
