"""The one we recommend for your own photos: ATSS with ResNet-18, whose class score also judges its box."""

from .atss_R_18 import data, lr_multiplier, model, optimizer, train

model.criterion.class_loss = "quality"
model.head.centerness = False
