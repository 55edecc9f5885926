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
            only_relu = type(conv) is Conv2d and conv.norm is None and conv.activation is F.relu_
            x = conv_relu(x, *operands_of(conv)) if only_relu and fuses(x) and is_fusable(conv) else conv(x)
        return x


def operands_of(conv: Any) -> tuple[Tensor, Tensor, Geometry]:
    return conv.weight, conv.bias, (conv.stride, conv.padding, conv.dilation, conv.groups)


def is_fusable(conv: Any) -> bool:
    """Whether ``operands_of`` describes the convolution's whole call."""
    pads_with_zeros = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return pads_with_zeros and conv.bias is not None and not is_hooked(conv)


def is_hooked(module: nn.Module) -> bool:
    """Hooks, and a ``forward`` set on the instance, run only in the module's own call."""
    own = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(own) or "forward" in vars(module) or bool(nn.modules.module._has_any_global_hook())


def conv_block(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, GroupNormReLU(NORM_GROUPS, out_channels))
