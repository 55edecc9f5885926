"""For CPUs and small devices: the default's head and recipe on MobileNetV4."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import FeaturePyramid, TimmBackbone

from .default import data, lr_multiplier, model, optimizer, train

model.backbone = L(FeaturePyramid)(
    bottom_up=L(TimmBackbone)(name="mobilenetv4_conv_small", fixed_stats=False),
    in_features=["res3", "res4", "res5"],
    out_channels=64,
    extra_from=None,
)
optimizer.params.backbone_lr_factor = 0.25
train.update(init_checkpoint="timm/mobilenetv4_conv_small.e2400_r224_in1k", epochs=24)
