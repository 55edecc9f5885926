"""FCOS with its authors' later improvements, but no centre sampling."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import FCOSAssigner, PointCoder

from .atss import model

model.backbone.relu_before_p7 = True
model.anchor_generator.offset = 0.5
model.assigner = L(FCOSAssigner)(size_bounds=[64.0, 128.0, 256.0, 512.0], center_radius=None, margin=0.0)
model.coder = L(PointCoder)(activation="relu", in_strides=True)
model.criterion.box_weight = 1.0
