"""FCOS with the full version of ATSS, which needs no size ranges."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import ATSSAssigner

from .fcos import data, lr_multiplier, model, optimizer, train

model.assigner = L(ATSSAssigner)(topk=9)
model.head.box_bias = 4.0  # these two as in the ATSS authors' head
model.criterion.box_weight = 2.0
