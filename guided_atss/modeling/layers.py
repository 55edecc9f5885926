"""Layers that heads and pyramids share."""

from typing import Any

from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.conv_relu import Geometry, conv_relu, fuses
from ..ops.group_norm import group_norm_relu

NORM_GROUPS = 8


class GroupNormReLU(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        return group_norm_relu(x, self.num_groups, self.weight, self.bias, self.eps)


class Tower(nn.Sequential):
    """Detectron2's convolutions in a row. On a GPU, one with no norm does its bias and ReLU in the same call."""

    def forward(self, x: Tensor) -> Tensor:
        for conv in self:
            is_plain = type(conv) is Conv2d and conv.norm is None and conv.activation is F.relu_
            x = conv_relu(x, *operands_of(conv)) if is_plain and fuses(x) and not has_hooks(conv) else conv(x)
        return x


def operands_of(conv: Any) -> tuple[Tensor, Tensor, Geometry]:
    return conv.weight, conv.bias, (conv.stride, conv.padding, conv.dilation, conv.groups)


def has_hooks(module: nn.Module) -> bool:
    """They run only in the module's own call."""
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def conv_block(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, GroupNormReLU(NORM_GROUPS, out_channels))
