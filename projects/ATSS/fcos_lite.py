"""FCOS with centre sampling, the "lite" version of ATSS."""

from .fcos import data, lr_multiplier, model, optimizer, train

model.assigner.center_radius = 1.5
