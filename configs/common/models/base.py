"""What all models share: a ResNet-50 FPN in pytorch style, for 80 classes."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import FeaturePyramid, ResNet

# The mean and deviation follow train.init_checkpoint, and are ImageNet's where it does not say.
imagenet = dict(pixel_mean=None, pixel_std=None, input_format="RGB")

backbone = L(FeaturePyramid)(
    bottom_up=L(ResNet)(depth=50, norm="fixed_stats", stride_in_1x1=False, freeze_at=2),
    in_features=["res3", "res4", "res5"],
    out_channels=256,
    extra_from="p5",
)
