"""Convolutions whose batch norm has fixed statistics, and so can be part of their weights."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.deform_conv import deform_conv
from ...ops.narrow_conv import is_narrow, safe_input
from ..deformable import DeformConv2d


class FixedStatsNorm(nn.Module):
    """The tensors of a batch norm whose statistics never change. Unlike ``FrozenBatchNorm2d``, it can still learn."""

    running_mean: Tensor
    running_var: Tensor
    eps = 1e-5

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels) - self.eps)  # caffe files hold no statistics


class FoldedConv2d(nn.Module):
    """A convolution and its ``FixedStatsNorm`` as one operation: the norm scales the weights, not the larger map."""

    added_layers = DeformConv2d.added_layers

    def __init__(self, conv: Conv2d) -> None:
        super().__init__()
        self.weight, self.norm = conv.weight, conv.norm
        self.offset = conv.offset if isinstance(conv, DeformConv2d) else None
        self.geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        self.prefolded: tuple[Tensor, Tensor] | None = None  # for the next call alone

    def forward(self, x: Tensor) -> Tensor:
        folded = self.next_weights()
        stride, _, _, groups = self.geometry
        if self.offset is not None:
            return deform_conv(x, self.offset(x), *folded, stride[0], groups)
        return F.conv2d(safe_input(x, stride) if is_narrow(self.weight, stride) else x, *folded, *self.geometry)

    def next_weights(self) -> tuple[Tensor, Tensor]:
        folded, self.prefolded = self.prefolded or self.folded(), None
        return folded

    def folded(self) -> tuple[Tensor, Tensor]:
        norm = self.norm
        scale, bias = _scale_and_bias(norm.weight, norm.bias, norm.running_mean, norm.running_var)
        return self.weight * scale[:, None, None, None], bias

    def fused(self) -> nn.Conv2d:
        """A plain convolution with the present weights folded in for good."""
        out_channels, in_channels, *kernel = self.weight.shape
        (stride, _), _, _, groups = self.geometry
        if self.offset is None:
            conv = nn.Conv2d(in_channels * groups, out_channels, kernel, *self.geometry, device="meta")  # type: ignore
        else:
            conv = DeformConv2d(in_channels * groups, out_channels, stride, groups=groups, device="meta")
            conv.offset = self.offset
        conv.weight, conv.bias = map(nn.Parameter, self.folded())
        return conv


def _scale_and_bias(weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    scale = weight * (variance + FixedStatsNorm.eps).rsqrt()
    return scale, bias - mean * scale


def fold_together(convs: Sequence[FoldedConv2d], dtype: torch.dtype) -> None:
    """Prepare the next call of each convolution, in a few launches for all whose filters have one shape."""
    groups = defaultdict(list)
    for conv in convs:
        groups[conv.weight.shape[1:]].append(conv)
    convs = [conv for group in groups.values() for conv in group]
    names = "weight", "bias", "running_mean", "running_var"
    scales, biases = _scale_and_bias(*(torch.cat([getattr(conv.norm, name) for conv in convs]) for name in names))

    counts = [[len(conv.weight) for conv in group] for group in groups.values()]
    weights: list[Tensor] = []
    for group, own_counts, scale in zip(groups.values(), counts, scales.split(list(map(sum, counts))), strict=True):
        joined = torch.cat([conv.weight for conv in group]) if len(group) > 1 else group[0].weight
        weights += (joined * scale[:, None, None, None]).to(dtype).split(own_counts)
    for conv, weight, bias in zip(convs, weights, biases.to(dtype).split(list(map(len, weights))), strict=True):
        conv.prefolded = weight, bias


def fold_stage(stage: nn.Module, inputs: tuple[Tensor]) -> None:
    """A stage at a time, so that its gradients can be sent while those of earlier stages are still computed."""
    (x,) = inputs
    if x.is_cpu or torch.compiler.is_compiling():  # launches cost nothing there, and the copies would
        return
    if convs := [conv for conv in stage.modules() if isinstance(conv, FoldedConv2d)]:
        fold_together(convs, x.dtype)
