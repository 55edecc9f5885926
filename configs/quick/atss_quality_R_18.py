"""ATSS with ResNet-18, whose class score also judges its box."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import QualityFocalLoss

from .atss_R_18 import data, lr_multiplier, model, optimizer, train

model.criterion.class_loss = L(QualityFocalLoss)()
model.head.centerness = False
