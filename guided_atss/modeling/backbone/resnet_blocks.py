"""Detectron2's stem and residual blocks. On a GPU, each convolution with a folded norm also does what follows it."""

from collections.abc import Sequence

from detectron2.modeling.backbone import resnet
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.conv_relu import Geometry, conv_relu, fuses
from ..layers import is_fusable, is_hooked, operands_of
from .folded_conv import FoldedConv2d


class Stem(resnet.BasicStem):
    def forward(self, x: Tensor) -> Tensor:
        if not (fuses(x) and _is_folded(self.conv1)):
            return super().forward(x)
        return F.max_pool2d(conv_relu(x, *_operands(self.conv1)), kernel_size=3, stride=2, padding=1)


class BasicBlock(resnet.BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        if not (fuses(x) and all(map(_is_folded, self.children()))):
            return super().forward(x)
        return _residual(x, [self.conv1, self.conv2], self.shortcut)


class BottleneckBlock(resnet.BottleneckBlock):
    def forward(self, x: Tensor) -> Tensor:
        if not (fuses(x) and all(map(_is_folded, self.children()))):
            return super().forward(x)
        return _residual(x, [self.conv1, self.conv2, self.conv3], self.shortcut)


def _residual(x: Tensor, convs: Sequence[nn.Module], projection: nn.Module | None) -> Tensor:
    shortcut, (weight, bias, geometry) = x, _operands(convs[-1])
    if projection is not None:  # its bias joins the last convolution's, which saves a pass over the map
        own_weight, own_bias, own_geometry = _operands(projection)
        shortcut, bias = F.conv2d(x, own_weight, None, *own_geometry), bias + own_bias
    for conv in convs[:-1]:
        x = conv_relu(x, *_operands(conv))
    return conv_relu(x, weight, bias, geometry, shortcut)


def _is_folded(conv: nn.Module) -> bool:
    """Whether a weight and a bias are all that it does."""
    if type(conv) is FoldedConv2d:
        return conv.offset is None and not is_hooked(conv)
    return type(conv) is nn.Conv2d and is_fusable(conv)


def _operands(conv: nn.Module) -> tuple[Tensor, Tensor, Geometry]:
    return (*conv.next_weights(), conv.geometry) if isinstance(conv, FoldedConv2d) else operands_of(conv)
