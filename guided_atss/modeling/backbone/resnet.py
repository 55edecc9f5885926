"""Detectron2's ResNet and ResNeXt, set up as the two papers' reference models have it."""

import re
from collections import defaultdict
from collections.abc import Sequence

import torch
from detectron2.layers import Conv2d
from detectron2.modeling.backbone import resnet
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.deform_conv import deform_conv
from ..deformable import DeformConv2d

STAGES = ("res2", "res3", "res4", "res5")
TIMM_TO_DETECTRON2 = [
    (r"^(conv1|bn1)", r"stem.\1"),
    (r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}"),
    (r"bn(\d)", r"conv\1.norm"),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
    (r"conv_offset", "offset"),
]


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
        folded, self.prefolded = self.prefolded or self.folded(), None
        if self.offset is None:
            return F.conv2d(x, *folded, *self.geometry)
        (stride, _), _, _, groups = self.geometry
        return deform_conv(x, self.offset(x), *folded, stride, groups)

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


def _fold_stage(stage: nn.Module, inputs: tuple[Tensor]) -> None:
    """A stage at a time, so that its gradients can be sent while those of earlier stages are still computed."""
    (x,) = inputs
    if x.is_cpu or torch.compiler.is_compiling():  # launches cost nothing there, and the copies would
        return
    if convs := [conv for conv in stage.modules() if isinstance(conv, FoldedConv2d)]:
        fold_together(convs, x.dtype)


def _deformable(conv: Conv2d) -> DeformConv2d:
    """With the same weights. Its offsets start as in the ATSS authors' backbones; MMDetection's start at zero."""
    options = dict(groups=conv.groups, bias=False, norm=conv.norm)
    deformable = DeformConv2d(conv.in_channels, conv.out_channels, conv.stride[0], **options)
    deformable.weight = conv.weight
    nn.init.kaiming_uniform_(deformable.offset.weight, a=1)
    return deformable


class ResNet(resnet.ResNet):
    """Detectron2's ResNet, with the same names for its weights.

    Args:
        norm: "fixed_stats" freezes batch statistics and trains scale and shift; "frozen" trains neither. Both are
            folded into the convolutions and need pretrained weights. Any norm of Detectron2 ("BN", "GN") also works.
        stride_in_1x1: true for caffe-style weights.
        freeze_at: 1 freezes the stem, 2 the first stage too, and so on.
        width: channels of the stem; narrower networks have no pretrained weights.
        groups, group_width: a ResNeXt, such as 64 and 4 for "64x4d". The first stage's 3x3 convolutions have so many
            groups of so many channels. With one group, ``group_width`` plays no part.
        deformable_stages: such as ["res4", "res5"]. The last 3x3 convolution of each of their blocks is deformable.
    """

    def __init__(
        self,
        *,
        depth: int,
        norm: str = "fixed_stats",
        stride_in_1x1: bool = False,
        freeze_at: int = 2,
        width: int = 64,
        groups: int = 1,
        group_width: int = 4,
        deformable_stages: Sequence[str] = (),
    ) -> None:
        blocks = {18: [2, 2, 2, 2], 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3], 152: [3, 8, 36, 3]}
        if depth not in blocks:
            raise ValueError(f"depth must be one of {list(blocks)}, not {depth!r}")
        if groups != 1 and depth < 50:
            raise ValueError(f"a ResNeXt has a depth of at least 50. For depth {depth}, set groups to 1")
        if not set(deformable_stages) <= set(STAGES):
            raise ValueError(f"deformable_stages must list some of {list(STAGES)}, not {deformable_stages!r}")
        folded = norm in ("fixed_stats", "frozen")
        layer = FixedStatsNorm if folded else norm
        stages, in_channels = [], width
        for stage, count in enumerate(blocks[depth]):
            block, out_channels, options = resnet.BasicBlock, width << stage, {}
            if depth >= 50:
                bottleneck = out_channels if groups == 1 else groups * group_width << stage
                options = {"bottleneck_channels": bottleneck, "num_groups": groups, "stride_in_1x1": stride_in_1x1}
                block, out_channels = resnet.BottleneckBlock, 4 * out_channels
            strides = [2 if stage else 1] + [1] * (count - 1)
            channels = {"in_channels": in_channels, "out_channels": out_channels}
            stages.append(self.make_stage(block, count, stride_per_block=strides, norm=layer, **channels, **options))
            for built in stages[-1] if STAGES[stage] in deformable_stages else ():
                built.conv2 = _deformable(built.conv2)
            in_channels = out_channels
        stem = resnet.BasicStem(out_channels=width, norm=layer)
        super().__init__(stem, stages, out_features=list(STAGES), freeze_at=freeze_at)

        for name, conv in list(self.named_modules()):
            if folded and isinstance(conv, Conv2d):
                if norm == "frozen":
                    conv.norm.requires_grad_(False)
                self.set_submodule(name, FoldedConv2d(conv))
        for name in self.stage_names:
            self.get_submodule(name).register_forward_pre_hook(_fold_stage)

    def rename_from_timm(self, name: str) -> str:
        """Our name for a tensor of timm's, torchvision's or MMDetection's ResNet."""
        for pattern, replacement in TIMM_TO_DETECTRON2:
            name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
        return name
