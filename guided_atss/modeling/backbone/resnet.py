"""Detectron2's ResNet and ResNeXt, set up as the two papers' reference models have it."""

import re
from collections.abc import Sequence

from detectron2.layers import Conv2d
from detectron2.modeling.backbone import resnet
from torch import Tensor, nn

from ...ops.narrow_conv import is_narrow, safe_input
from ..deformable import DeformConv2d
from .folded_conv import FixedStatsNorm, FoldedConv2d, fold_stage
from .resnet_blocks import BasicBlock, BottleneckBlock, Stem

STAGES = ("res2", "res3", "res4", "res5")
TIMM_TO_DETECTRON2 = [
    (r"^(conv1|bn1)", r"stem.\1"),
    (r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}"),
    (r"bn(\d)", r"conv\1.norm"),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
    (r"conv_offset", "offset"),
]


def _deformable(conv: Conv2d) -> DeformConv2d:
    """With the same weights. Its offsets start as in the ATSS authors' backbones; MMDetection's start at zero."""
    options = dict(groups=conv.groups, bias=False, norm=conv.norm)
    deformable = DeformConv2d(conv.in_channels, conv.out_channels, conv.stride[0], **options)
    deformable.weight = conv.weight
    nn.init.kaiming_uniform_(deformable.offset.weight, a=1)
    return deformable


def _with_safe_input(conv: Conv2d, inputs: tuple[Tensor]) -> Tensor:
    return safe_input(inputs[0], conv.stride)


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
            block, out_channels, options = BasicBlock, width << stage, {}
            if depth >= 50:
                bottleneck = out_channels if groups == 1 else groups * group_width << stage
                options = {"bottleneck_channels": bottleneck, "num_groups": groups, "stride_in_1x1": stride_in_1x1}
                block, out_channels = BottleneckBlock, 4 * out_channels
            strides = [2 if stage else 1] + [1] * (count - 1)
            channels = {"in_channels": in_channels, "out_channels": out_channels}
            stages.append(self.make_stage(block, count, stride_per_block=strides, norm=layer, **channels, **options))
            for built in stages[-1] if STAGES[stage] in deformable_stages else ():
                built.conv2 = _deformable(built.conv2)
            in_channels = out_channels
        stem = Stem(out_channels=width, norm=layer)
        super().__init__(stem, stages, out_features=list(STAGES), freeze_at=freeze_at)

        for name, conv in list(self.named_modules()):
            if folded and isinstance(conv, Conv2d):
                if norm == "frozen":
                    conv.norm.requires_grad_(False)
                self.set_submodule(name, FoldedConv2d(conv))
            elif isinstance(conv, Conv2d) and is_narrow(conv.weight, conv.stride):
                conv.register_forward_pre_hook(_with_safe_input)
        for name in self.stage_names:
            self.get_submodule(name).register_forward_pre_hook(fold_stage)

    def rename_from_timm(self, name: str) -> str:
        """Our name for a tensor of timm's, torchvision's or MMDetection's ResNet."""
        for pattern, replacement in TIMM_TO_DETECTRON2:
            name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
        return name
