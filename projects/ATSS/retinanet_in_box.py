"""The fourth rung: GroupNorm, GIoU and positives centred in their object, but no centerness."""

from .retinanet_centerness import data, lr_multiplier, model, optimizer, train

model.head.centerness = False
