"""ATSS with ResNet-50 on COCO, as published."""

from ..common.coco_1x import data, lr_multiplier, optimizer, train
from ..common.models.atss import model
