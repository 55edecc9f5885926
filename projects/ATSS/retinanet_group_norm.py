"""The second rung: GroupNorm, with RetinaNet's L1 loss on deltas."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import SmoothL1Loss

from .retinanet_giou import data, lr_multiplier, model, optimizer, train

model.coder.stds = [1.0, 1.0, 1.0, 1.0]
model.criterion.update(box_loss=L(SmoothL1Loss)(beta=0.0), box_weight=1.0)
