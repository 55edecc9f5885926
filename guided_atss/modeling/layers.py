"""Layers that heads and pyramids share."""

from torch import Tensor, nn

from ..ops.group_norm import group_norm_relu

NORM_GROUPS = 8


class GroupNormReLU(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        return group_norm_relu(x, self.num_groups, self.weight, self.bias, self.eps)


def conv_block(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, GroupNormReLU(NORM_GROUPS, out_channels))
