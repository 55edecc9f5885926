"""RetinaNet's IoU rule with regression from a point."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import PointCoder

from .retinanet_improved import data, lr_multiplier, model, optimizer, train

model.coder = L(PointCoder)()
model.head.box_bias = 4.0  # strides to each side: training starts from the anchor box
