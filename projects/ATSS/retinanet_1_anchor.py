"""The ladder's first rung: RetinaNet with one square anchor per cell."""

from .retinanet_group_norm import data, lr_multiplier, model, optimizer, train

model.head.norm_groups = None
