"""The third rung: GroupNorm and GIoU, with positives centred anywhere."""

from .retinanet_in_box import data, lr_multiplier, model, optimizer, train

model.assigner.inside_only = False
