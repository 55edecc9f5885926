"""What all models share: a ResNet-50 FPN in pytorch style, for 80 classes."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import FeaturePyramid, ResNet

imagenet = dict(pixel_mean=[123.675, 116.28, 103.53], pixel_std=[58.395, 57.12, 57.375], input_format="RGB")

backbone = L(FeaturePyramid)(
    bottom_up=L(ResNet)(depth=50, norm="fixed_stats", stride_in_1x1=False, freeze_at=2),
    in_features=["res3", "res4", "res5"],
    out_channels=256,
    extra_from="p5",
)
