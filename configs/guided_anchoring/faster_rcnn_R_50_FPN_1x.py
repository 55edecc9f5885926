"""Faster R-CNN with ResNet-50 on COCO: the baseline of GA-Faster R-CNN."""

from ..common.coco_1x import data, lr_multiplier, optimizer, train
from ..common.models.faster_rcnn import model

optimizer.lr = 0.02
