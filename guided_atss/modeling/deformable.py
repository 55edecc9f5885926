"""The deformable layer of backbones and towers."""

from typing import Any

from detectron2.layers import Conv2d
from torch import Tensor, nn

from ..ops.deform_conv import PREDICTED, deform_conv


class DeformConv2d(Conv2d):
    """Detectron2's ``Conv2d`` at 3x3, whose taps are moved and weighted by an ordinary convolution, ``offset``."""

    added_layers = ("offset",)

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, **options: Any) -> None:
        super().__init__(in_channels, out_channels, 3, stride, padding=1, **options)
        self.offset = nn.Conv2d(in_channels, PREDICTED, 3, stride, padding=1, device=self.weight.device)
        nn.init.zeros_(self.offset.bias)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        x = deform_conv(x, self.offset(x), self.weight, self.bias, self.stride[0], self.groups)
        x = x if self.norm is None else self.norm(x)
        return x if self.activation is None else self.activation(x)
