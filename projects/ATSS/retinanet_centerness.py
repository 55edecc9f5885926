"""The fifth rung: everything but the learned scale per level."""

from .retinanet_improved import data, lr_multiplier, model, optimizer, train

model.head.level_scales = False
