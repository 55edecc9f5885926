"""Guided ATSS with ResNet-50 on COCO: guided anchors, feature adaption and adaptive sample selection."""

from ..common.coco_1x import data, lr_multiplier, optimizer, train
from ..common.models.guided_atss import model

train.clip_norm = 35.0
