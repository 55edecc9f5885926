"""The second rung: GroupNorm, with RetinaNet's L1 loss on deltas."""

from .retinanet_giou import data, lr_multiplier, model, optimizer, train

model.coder.stds = [1.0, 1.0, 1.0, 1.0]
model.criterion.update(box_loss="smooth_l1", beta=0.0, box_weight=1.0)
