"""For CPUs and small devices: the default's recipe on MobileNetV3, with one tower for classes and boxes."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import FeaturePyramid, TimmBackbone

from .default import data, lr_multiplier, model, optimizer, train

model.backbone = L(FeaturePyramid)(
    bottom_up=L(TimmBackbone)(name="mobilenetv3_large_100", fixed_stats=False, train_depthwise=False),
    in_features=["res3", "res4", "res5"],
    out_channels=64,
    extra_from=None,
    lateral_norm_groups=8,
)
model.head.shared_tower = True
model.guide.location.threshold = 0.03  # beside so light a trunk, the adaption's time counts
optimizer.params.backbone_lr_factor = 0.25
train.update(init_checkpoint="timm/mobilenetv3_large_100.ra_in1k", epochs=24)
