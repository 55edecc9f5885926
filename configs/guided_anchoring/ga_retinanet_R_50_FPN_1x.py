"""GA-RetinaNet with ResNet-50 on COCO."""

from ..common.coco_1x import data, lr_multiplier, optimizer, train
from ..common.models.ga_retinanet import model

train.clip_norm = 35.0
